"""The WGSL code generator of the Vulkan backend."""
