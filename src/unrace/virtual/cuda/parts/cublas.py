"""cuBLAS cannot run here, and its kernels carry no PTX.

Yet many programs make a handle that they hardly use.
"""

from unrace.virtual.cuda.calls import answers
from unrace.virtual.cuda.state import Part

_HANDLE_BYTES = 4096


class Cublas(Part):
    @answers("cublasCreate cublasLtCreate")
    def create(self, result: int) -> None:
        self._program.store("Q", result, self._program.map(_HANDLE_BYTES))

    @answers("cublasDestroy cublasLtDestroy cublasSetStream cublasSetMathMode cublasSetWorkspace")
    @answers("cublasSetPointerMode cublasSetAtomicsMode")
    def change_nothing(self) -> None:
        """These concern only the handle."""

    @answers("cublasSgemm cublasDgemm cublasHgemm cublasCgemm cublasZgemm cublasGemmEx cublasSgemmEx")
    @answers("cublasSgemmStridedBatched cublasDgemmStridedBatched cublasHgemmStridedBatched")
    @answers("cublasGemmStridedBatchedEx")
    def product(self, *words: int) -> None:
        """Tests often take their reference from one. It succeeds, as a kernel with no PTX."""
        self._gpu.observer.without_ptx(name := self._state.call, "cuBLAS's kernels carry no PTX")
        for allocation in filter(None, map(self._gpu.memory.at, words)):
            allocation.was_written(f"an operand of {name}, which has no PTX to execute")

    @answers("cublasLtMatmul cublasLtMatmulAlgoGetHeuristic")
    def refuse(self) -> None:
        raise NotImplementedError("cuBLASLt needs a GPU")
