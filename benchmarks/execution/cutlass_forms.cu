// CUTLASS kernels that use the rarer tensor-core and copy instructions, against sums made on the host.
// The inputs are small integers, so every result must be exact. cutlass_forms.py gives the macros.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#if defined(RUN_CONVOLUTION)
#include <cutlass/conv/collective/collective_builder.hpp>
#include <cutlass/conv/device/conv_universal_adapter.hpp>
#include <cutlass/conv/kernel/conv_universal.hpp>
#else
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#endif
#if defined(RUN_SPARSE)
#include <cutlass/transform/device/transform_universal_adapter.hpp>
#include <cutlass/transform/kernel/sparse_gemm_compressor.hpp>
#endif
#include <vector>

using namespace cute;
namespace arch = cutlass::arch;
namespace epilogue = cutlass::epilogue;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Problem = Shape<int, int, int, int>;
#include "choices.h"

template <class Element>
Element* allocate(size_t count) {
  Element* memory;
  cudaMallocManaged(&memory, count * sizeof(Element) + 16);
  return memory;
}

std::vector<float> integers(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = rand() % 7 - 3;
  return values;
}

template <class Element>
Element* stored(const std::vector<float>& values) {
  Element* memory = allocate<Element>(values.size());
  auto elements = recast_ptr<Element>(memory);
  for (size_t at = 0; at < values.size(); ++at) elements[at] = Element(values[at]);
  return memory;
}

template <class Operator>
void run(const typename Operator::Arguments& arguments) {
  Operator kernel;
  if (kernel.can_implement(arguments) != cutlass::Status::kSuccess) exit(2);
  if (kernel.initialize(arguments, allocate<char>(Operator::get_workspace_size(arguments))) != cutlass::Status::kSuccess) exit(3);
  if (kernel.run() != cutlass::Status::kSuccess || cudaDeviceSynchronize()) exit(4);
}

int compare(const float* result, const std::vector<float>& left, const std::vector<float>& right, int k) {
  const int m = left.size() / k, n = right.size() / k;
  int wrong = 0;
  for (int at = 0; at < m * n; ++at) {
    float sum = 0;
    for (int step = 0; step < k; ++step) sum += left[at / n * k + step] * right[at % n * k + step];
    wrong += result[at] != sum;
  }
  printf("%d of %d results are wrong\n", wrong, m * n);
  return wrong != 0;
}

auto pitch(int64_t elements) { return make_stride(elements, _1{}, int64_t{0}); }

template <class Class, class Layout>
using EpilogueFor = typename epilogue::collective::CollectiveBuilder<
    Arch, Class, MmaTile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, float, Layout, 4, float,
    Layout, 4, EpilogueSchedule>::CollectiveOp;

#if defined(RUN_CONVOLUTION)

int main() {
  namespace conv = cutlass::conv;
  using Images = cutlass::layout::TensorNHWC;
  using Epilogue = EpilogueFor<arch::OpClassTensorOp, Images>;
  using Mainloop = conv::collective::CollectiveBuilder<
      Arch, arch::OpClassTensorOp, conv::Operator::kFprop, Input, Images, 8, Input, Images, 8, float, MmaTile, Cluster,
      conv::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>, Schedule>::CollectiveOp;
  using Sizes = conv::ConvProblemShape<conv::Operator::kFprop, 2>;
  using Kernel = conv::kernel::ConvUniversal<Sizes, Mainloop, Epilogue>;
  const int n = 3, h = 13, w = 9, c = 72, k = 96, p = 7, q = 9;  // a 3 x 3 filter, padded by 1, with a step of 2 in H
  const Sizes sizes(conv::Mode::kCrossCorrelation, {n, h, w, c}, {k, 3, 3, c}, {1, 1}, {1, 1}, {2, 1}, {1, 1}, 1);
  const auto images = integers(n * h * w * c), filters = integers(k * 9 * c);
  float* result = allocate<float>(n * p * q * k);
  Kernel::StrideD stride;
  get<0>(stride) = {k, q * k, p * q * k};
  run<conv::device::ConvUniversalAdapter<Kernel>>(
      {sizes, {stored<Input>(images), stored<Input>(filters)}, {{1.0f, 0.0f}, result, stride, result, stride}});
  std::vector<float> windows;
  for (int pixel = 0; pixel < n * p * q; ++pixel)
    for (int at = 0; at < 9 * c; ++at) {
      const int y = pixel / q % p * 2 + at / c / 3 - 1, x = pixel % q + at / c % 3 - 1;
      const bool inside = y >= 0 && y < h && x >= 0 && x < w;
      windows.push_back(inside ? images[((pixel / q / p * h + y) * w + x) * c + at % c] : 0);
    }
  return compare(result, windows, filters, 9 * c);
}

#else

template <class Class, class Operand, int ALIGNMENT, int A_ALIGNMENT = ALIGNMENT>
struct GemmOf {
  using Epilogue = EpilogueFor<Class, Rows>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, Class, Operand, Rows, A_ALIGNMENT, Operand, Columns, ALIGNMENT, float, MmaTile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<Problem, Mainloop, Epilogue, void>>;
};

constexpr int M = 256, N = 512, K = 1536;
constexpr auto MODE = cutlass::gemm::GemmUniversalMode::kGemm;

#if defined(RUN_SPARSE)

int main() {
  constexpr int ALIGNMENT = 16 / sizeof(Input), GROUP = sizeof(Input) == 4 ? 2 : 4;
  using Sparse = GemmOf<arch::OpClassSparseTensorOp, Input, ALIGNMENT, 2 * ALIGNMENT>;
  using Config = Sparse::Mainloop::SparseConfig;
  using Compressor = cutlass::transform::kernel::StructuredSparseCompressor<Problem, Input, Rows, Config, Arch>;
  auto a = integers(M * K), b = integers(N * K);
  for (int at = 0; at < M * K; at += GROUP) {
    const int first = rand() % GROUP;
    a[at + first] = 0;
    if (GROUP == 4) a[at + (first + 1 + rand() % 3) % 4] = 0;
  }
  const Problem problem{M, N, K, 1};
  Input* packed = allocate<Input>(M * K);
  auto* metadata = allocate<Sparse::Mainloop::ElementE>(M * K);
  float* result = allocate<float>(M * N);
  run<cutlass::transform::device::TransformUniversalAdapter<Compressor>>(
      {problem, {stored<Input>(a), make_stride(int64_t{K}, _1{}, int64_t{M * K}), packed, metadata}, {0, 4}});
  run<Sparse::Gemm>({MODE,
                     problem,
                     {packed, Config::fill_layoutA(problem), stored<Input>(b), pitch(K), metadata, Config::fill_layoutE(problem)},
                     {{1.0f, 0.0f}, result, pitch(N), result, pitch(N)}});
  return compare(result, a, b, K);
}

#else

template <class Layout>
Scale* scales_for(std::vector<float>& values, Layout layout) {
  Scale* scales = allocate<Scale>(cosize(layout));
  for (size_t at = 0; at < values.size(); at += BLOCK) {
    const float scale = 1 << rand() % 3;
    scales[layout(int(at / K), int(at % K), 0)] = Scale(scale);
    for (int step = 0; step < BLOCK; ++step) values[at + step] *= scale;
  }
  return scales;
}

int main() {
  using Scaled = GemmOf<arch::OpClassBlockScaledTensorOp, tuple<Input, Scale>, 32>;
  using Config = Scaled::Mainloop::Sm1xxBlkScaledConfig;
  const Problem problem{M, N, K, 1};
  auto a = integers(M * K), b = integers(N * K);
  const Input *left = stored<Input>(a), *right = stored<Input>(b);
  const auto of_a = Config::tile_atom_to_shape_SFA(problem);
  const auto of_b = Config::tile_atom_to_shape_SFB(problem);
  float* result = allocate<float>(M * N);
  run<Scaled::Gemm>({MODE,
                     problem,
                     {left, pitch(K), right, pitch(K), scales_for(a, of_a), of_a, scales_for(b, of_b), of_b},
                     {{1.0f, 0.0f}, result, pitch(N), result, pitch(N)}});
  return compare(result, a, b, K);
}

#endif
#endif
