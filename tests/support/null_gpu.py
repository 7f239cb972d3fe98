"""A device for Intel's driver in its null-hardware mode, where no kernel executes."""

import numpy as np

from syclone.devices import Device


class ZeroDownloadDevice(Device):
    """Downloads return zeros. They would hold garbage, which would be read as token ids."""

    def download_async(self, buffer):
        get_result = super().download_async(buffer)
        return lambda: np.zeros_like(get_result())

    def download(self, buffer):
        return self.download_async(buffer)()
