"""Lets a worker on the CPU share its KV tensors as if they were on a GPU, through the CUDA emulator."""

import ctypes


def pretend_gpu(emulator, device=0):
    """For the rest of this process."""
    from helixkv.vllm import HelixKVConnector, _pages

    driver, start = ctypes.CDLL(emulator), _pages.Pages.__init__

    def start_on_gpu(pages, form, caches, *arguments):
        start(pages, form, caches, *arguments)
        storage = caches[0].untyped_storage()
        driver.hx_emulated_adopt(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), device)

    _pages.Pages.__init__, _pages.Pages.on_gpu = start_on_gpu, True
    HelixKVConnector.get_mem_pool_context = lambda _: None
