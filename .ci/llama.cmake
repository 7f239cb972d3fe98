# The tests need only llama.cpp's core library. The other targets dominate the compile time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
# The arithmetic is in ggml, which stays optimised.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
