import pytest

from trainguard.failures import is_device_error, is_fatal, is_lost_process, is_out_of_memory

IN_WORKER = "Caught RuntimeError in DataLoader worker process 0.\nTraceback:\nRuntimeError: "
MESSAGES = {
    "CUDA out of memory. Tried to allocate 2.00 GiB": is_out_of_memory,
    "CUDA error: out of memory": is_out_of_memory,
    "MPS backend out of memory (MPS allocated: 1 GB)": is_out_of_memory,
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`": is_out_of_memory,
    "[enforce fail at alloc_cpu.cpp:75] err == 0. DefaultCPUAllocator: can't allocate memory: "
    "you tried": is_out_of_memory,
    "CUDA error: an illegal memory access was encountered": is_device_error,
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED": is_device_error,
    "NCCL communicator was aborted on rank 1.": is_lost_process,
    "[../third_party/gloo/gloo/transport/tcp/pair.cc:598] Connection closed": is_lost_process,
    "DataLoader worker (pid(s) 17) exited unexpectedly": is_lost_process,
}


@pytest.mark.parametrize("lead", ["", IN_WORKER])
@pytest.mark.parametrize("message", MESSAGES)
def test_an_error_is_told_by_its_beginning(message, lead):
    kinds = is_out_of_memory, is_device_error, is_lost_process
    assert [kind for kind in kinds if kind(RuntimeError(lead + message))] == [MESSAGES[message]]


@pytest.mark.parametrize("folder", ["nccl_runs", "NCCL error", "out of memory", "CUDA error"])
def test_no_word_in_a_path_makes_an_error_fatal(folder):
    assert not is_fatal(RuntimeError(f"Error opening '/data/{folder}/x.wav': System error."))
