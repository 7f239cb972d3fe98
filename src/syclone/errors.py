"""User-facing exceptions. Each message is complete without a traceback."""


class Error(Exception):
    """Base class of every error that syclone reports to a user."""


class ModelError(Error):
    """A model is missing, is corrupt, or uses an unsupported feature."""


class InputError(Error):
    """A prompt, message or option is invalid."""


class ContextLengthError(InputError):
    """A prompt is longer than the context that the model was loaded with."""


class DeviceError(Error):
    """A device is missing, is out of memory, or failed."""


class KernelError(Error):
    """A kernel uses a construct outside the kernel language."""
