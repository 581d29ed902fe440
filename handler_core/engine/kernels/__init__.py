"""Compiled CPU code. Each output is summed in one fixed order, so it cannot depend on its batch or on the threads.

The modules here need Numba, which an exported handler may lack: import them only where `devices.uses_kernels` holds.
"""
