// One GEMM from CUTLASS's collective builders. cutlass.py writes choices.h.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cute;
using namespace cutlass::gemm;
namespace epilogue = cutlass::epilogue;
#include "choices.h"

using Output = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using TensorCores = cutlass::arch::OpClassTensorOp;
constexpr int ALIGNMENT = 16 / sizeof(Input);

using Epilogue = epilogue::collective::CollectiveBuilder<
    Arch, TensorCores, MmaTile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, Output, Rows, 8,
    Output, Rows, 8, EpilogueSchedule>::CollectiveOp;
using Stages = collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Mainloop = collective::CollectiveBuilder<Arch, TensorCores, Input, Rows, ALIGNMENT, Input,
                                               cutlass::layout::ColumnMajor, ALIGNMENT, float, MmaTile, Cluster,
                                               Stages, Schedule>::CollectiveOp;
using Gemm = device::GemmUniversalAdapter<kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue, Scheduler>>;

template <class Element>
Element* allocate(size_t count) {
  Element* memory;
  cudaMalloc(&memory, count * sizeof(Element));
  return memory;
}

int main(int, char** sizes) {
  const int m = atoi(sizes[1]), n = atoi(sizes[2]), k = atoi(sizes[3]);
  const auto pitch = [](int64_t elements) { return make_stride(elements, _1{}, int64_t{0}); };
  const Gemm::Arguments arguments{GemmUniversalMode::kGemm,
                                  {m, n, k, 1},
                                  {allocate<Input>(m * k), pitch(k), allocate<Input>(n * k), pitch(k)},
                                  {{1.0f, 1.0f}, allocate<Output>(m * n), pitch(n), allocate<Output>(m * n), pitch(n)}};
  return Gemm()(arguments, allocate<char>(Gemm::get_workspace_size(arguments))) != cutlass::Status::kSuccess;
}
