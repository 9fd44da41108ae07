// Puts a C function into MLX's lazy graph, as mx.fast.metal_kernel does for Metal source.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "tensor.h"

namespace mx = mlx::core;

namespace {

constexpr size_t SHORT_COPY = 1 << 16;  // bytes

Tensor describe(const mx::array& a) {
  Type type = a.dtype() == mx::float32    ? Type::f32
              : a.dtype() == mx::float16  ? Type::f16
              : a.dtype() == mx::bfloat16 ? Type::bf16
                                          : Type::u32;
  int64_t cols = a.shape(-1);
  return {const_cast<void*>(a.data<void>()), cols ? int64_t(a.size()) / cols : 0, cols, type};
}

// Copies a strided block to `to` in row order, and returns the end of what it wrote.
char* gather(char* to, const char* from, const int* shape, const int64_t* strides, int ndim, int item) {
  if (ndim == 0 || (ndim == 1 && strides[0] == 1)) {
    size_t bytes = size_t(item) * (ndim ? shape[0] : 1);
    return static_cast<char*>(std::memcpy(to, from, bytes)) + bytes;
  }
  for (int i = 0; i < shape[0]; i++)
    to = gather(to, from + i * strides[0] * item, shape + 1, strides + 1, ndim - 1, item);
  return to;
}

void queue_copy(const mx::array& from, mx::array& to, mx::cpu::CommandEncoder& encoder) {
  to.set_data(mx::allocator::malloc(to.nbytes()));
  encoder.dispatch([to = to.data<char>(), from = from.data<char>(), shape = from.shape(),
                    strides = from.strides(), item = from.itemsize()] {
    gather(to, from, shape.data(), strides.data(), shape.size(), item);
  });
}

class CpuKernel : public mx::Primitive {
 public:
  using Primitive::Primitive;

  Kernel kernel;
  std::vector<double> args;
  int threads;
  int updates;  // so many first outputs are the first inputs, with some of each overwritten
  uint64_t in_graph = 0;  // a bit per input slot

  // Inputs that were computed already, which most are: weights. They stay out of the graph, where
  // MLX would visit each of them several times in every pass.
  std::vector<Tensor> known;  // by slot
  std::vector<std::shared_ptr<mx::array::Data>> known_buffers;

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    auto& encoder = mx::cpu::get_command_encoder(stream());
    // Each output has a list of the inputs. MLX is about to drop them, and until then they share.
    for (auto& output : outputs)
      if (updates && &output.inputs() != &inputs) output.inputs().clear();

    // MLX keeps the graph's buffers alive, so the task needs only their addresses.
    std::vector<Tensor> tensors = known;
    const int slots = tensors.size();
    auto input = inputs.begin();
    for (int slot = 0; slot < slots; slot++) {
      if (!(in_graph >> slot & 1)) continue;
      const mx::array& a = *input++;
      if (slot < updates) {
        // The previous pass holds a buffer until it has run. Waiting costs less than a long copy.
        if (a.data_shared_ptr().use_count() > 1 && a.nbytes() > SHORT_COPY) mx::synchronize(stream());
        if (a.is_donatable() && a.flags().row_contiguous) outputs[slot].copy_shared_buffer(a);
        else queue_copy(a, outputs[slot], encoder);
      } else if (a.flags().row_contiguous) {
        tensors[slot] = describe(a);
      } else {
        mx::array copy(a.shape(), a.dtype(), nullptr, {});
        queue_copy(a, copy, encoder);
        tensors[slot] = describe(copy);
        encoder.add_temporary(std::move(copy));
      }
    }
    for (int i = 0; i < int(outputs.size()); i++) {
      if (i >= updates) outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      tensors.push_back(describe(outputs[i]));
    }
    encoder.dispatch([tensors = std::move(tensors), kernel = kernel, args = args, slots, threads = threads,
                      alive = known_buffers] {
      kernel({tensors.data(), tensors.data() + slots, int(tensors.size()) - slots, args.data(), threads});
    });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("mlx_mtp's CPU kernels cannot run on a GPU stream");
  }
  const char* name() const override { return "CpuKernel"; }
};

using Inputs = std::vector<std::optional<mx::array>>;
using Outputs = std::vector<std::pair<std::vector<int>, mx::Dtype>>;

// The kernel also updates its first `updates` inputs: in place when nothing else holds them.
std::vector<mx::array> call(uintptr_t kernel, int threads, Inputs slots, const Outputs& outputs,
                            std::vector<double> args, int updates) {
  if (slots.size() > 64) throw std::invalid_argument("a CPU kernel takes at most 64 inputs");
  auto op = std::make_shared<CpuKernel>(mx::to_stream(mx::Device(mx::Device::cpu)));
  op->kernel = reinterpret_cast<Kernel>(kernel);
  op->args = std::move(args);
  op->threads = threads;
  op->updates = updates;
  op->known.resize(slots.size());
  op->known_buffers.reserve(slots.size());

  std::vector<mx::array> inputs;
  for (int slot = 0; slot < int(slots.size()); slot++) {
    if (!slots[slot]) continue;
    mx::array& a = *slots[slot];
    if (slot >= updates && a.status() == mx::array::available && a.flags().row_contiguous && !a.is_tracer()) {
      op->known[slot] = describe(a);
      op->known_buffers.push_back(a.data_shared_ptr());
    } else {
      op->in_graph |= uint64_t(1) << slot;
      inputs.push_back(std::move(a));
    }
  }
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (int i = 0; i < updates; i++) {
    shapes.push_back(inputs[i].shape());
    dtypes.push_back(inputs[i].dtype());
  }
  for (auto& [shape, dtype] : outputs) {
    shapes.emplace_back(shape.begin(), shape.end());
    dtypes.push_back(dtype);
  }
  if (shapes.size() == 1) return {mx::array(std::move(shapes[0]), dtypes[0], op, std::move(inputs))};
  return mx::array::make_arrays(std::move(shapes), dtypes, op, inputs);
}

}  // namespace

NB_MODULE(mlx_mtp_bridge, module) {
  using nanobind::arg;
  module.def("call", &call, arg(), arg(), arg(), arg(), arg(), arg("updates") = 0);
}
