// Puts a C function into MLX's lazy graph, as mx.fast.metal_kernel does for Metal source.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <future>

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
  int64_t run = 1;  // items that lie together
  int outer = ndim;
  while (outer && (strides[outer - 1] == run || shape[outer - 1] == 1)) run *= shape[--outer];
  if (!outer) return static_cast<char*>(std::memcpy(to, from, run * item)) + run * item;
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

// Whether an input has been computed, as weights have. Such inputs stay out of the graph, where MLX
// would visit each of them several times in every pass.
bool is_known(const mx::array& a) { return a.status() == mx::array::available && a.flags().row_contiguous && !a.is_tracer(); }

// Consecutive input slots that are all known, described once for many calls.
struct Bound {
  std::vector<Tensor> tensors;
  std::shared_ptr<void> buffers;
};

// What may stand for `slots` among a call's: one `Bound` if they are all known, or else themselves.
nanobind::list bind(nanobind::list slots) {
  Bound bound;
  auto buffers = std::make_shared<std::vector<std::shared_ptr<mx::array::Data>>>();
  for (const nanobind::handle given : slots) {
    bound.tensors.emplace_back();
    if (given.is_none()) continue;
    const mx::array& a = nanobind::cast<const mx::array&>(given);
    if (!is_known(a)) return slots;
    bound.tensors.back() = describe(a);
    buffers->push_back(a.data_shared_ptr());
  }
  bound.buffers = buffers;
  nanobind::list one;
  one.append(std::move(bound));
  return one;
}

// A call, shared by the graph and the stream's task.
struct Job {
  Kernel kernel;
  std::vector<double> args;
  int threads, slots;
  std::vector<Tensor> tensors;               // the input slots, then the outputs
  std::vector<std::shared_ptr<void>> known;  // keeps alive the inputs that are not in the graph
};

thread_local std::shared_future<void> last_queued;  // ready when the last job that this thread queued has run

class CpuKernel : public mx::Primitive {
 public:
  using Primitive::Primitive;

  std::shared_ptr<Job> job = std::make_shared<Job>();
  std::vector<int> in_graph;  // the slot of each of the graph's inputs
  int updates;                // so many first outputs are the first inputs, with some of each overwritten
  std::shared_future<void> previous_pass = last_queued;

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    auto& encoder = mx::cpu::get_command_encoder(stream());
    // Each output has a list of the inputs. MLX is about to drop them, and until then they share.
    for (auto& output : outputs)
      if (updates && &output.inputs() != &inputs) output.inputs().clear();
    // A compiled function runs one primitive many times, and an earlier task may still be queued.
    if (job->tensors.size() > job->slots) job = std::make_shared<Job>(*job), job->tensors.resize(job->slots);

    // MLX keeps the graph's buffers alive, so the task needs only their addresses.
    for (size_t i = 0; i < inputs.size(); i++) {
      const mx::array& a = inputs[i];
      if (const int slot = in_graph[i]; slot < updates) {
        if (a.nbytes() > SHORT_COPY) await_release(a);
        if (a.is_donatable() && a.flags().row_contiguous) outputs[slot].copy_shared_buffer(a);
        else queue_copy(a, outputs[slot], encoder);
      } else if (a.flags().row_contiguous) {
        job->tensors[slot] = describe(a);
      } else {
        mx::array copy(a.shape(), a.dtype(), nullptr, {});
        queue_copy(a, copy, encoder);
        job->tensors[slot] = describe(copy);
        encoder.add_temporary(std::move(copy));
      }
    }
    for (int i = 0; i < int(outputs.size()); i++) {
      if (i >= updates) outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      job->tensors.push_back(describe(outputs[i]));
    }
    auto done = std::make_shared<std::promise<void>>();
    last_queued = done->get_future();
    encoder.dispatch([job = job, done] {
      const Tensor* tensors = job->tensors.data();
      job->kernel({tensors, tensors + job->slots, int(job->tensors.size()) - job->slots, job->args.data(), job->threads});
      done->set_value();
    });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("mlx_mtp's CPU kernels cannot run on a GPU stream");
  }
  const char* name() const override { return "CpuKernel"; }

 private:
  // The previous pass holds a buffer until it has run, and waiting costs less than a long copy.
  // The first layer waits even if its own buffer is free. Otherwise a later one would wait, each
  // step would end later in its pass than the last did, and plain decoding would seem slower than it is.
  void await_release(const mx::array& buffer) {
    if (previous_pass.valid()) previous_pass.wait();
    if (buffer.data_shared_ptr().use_count() > 1) mx::synchronize(stream());
  }
};

using Outputs = std::vector<std::pair<std::vector<int>, mx::Dtype>>;

// The input slots are arrays, None or from `bind`. The kernel also updates the first `updates` of them: in
// place when nothing else holds them.
std::vector<mx::array> call(uintptr_t kernel, int threads, nanobind::sequence sequence, const Outputs& outputs,
                            std::vector<double> args, int updates) {
  auto op = std::make_shared<CpuKernel>(mx::to_stream(mx::Device(mx::Device::cpu)));
  Job& job = *op->job = {reinterpret_cast<Kernel>(kernel), std::move(args), threads};
  op->updates = updates;

  std::vector<mx::array> inputs;
  for (const nanobind::handle given : nanobind::tuple(sequence)) {
    const int slot = job.tensors.size();
    if (given.is_none()) {
      job.tensors.emplace_back();
    } else if (const mx::array* a; !nanobind::try_cast(given, a, false)) {
      const Bound& bound = nanobind::cast<const Bound&>(given);
      job.tensors.insert(job.tensors.end(), bound.tensors.begin(), bound.tensors.end());
      job.known.push_back(bound.buffers);
    } else if (slot >= updates && is_known(*a)) {
      job.tensors.push_back(describe(*a));
      job.known.push_back(a->data_shared_ptr());
    } else {
      job.tensors.emplace_back();
      op->in_graph.push_back(slot);
      inputs.push_back(*a);
    }
  }
  job.slots = job.tensors.size();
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
  nanobind::class_<Bound>(module, "Bound");
  module.def("bind", &bind);
  module.def("call", &call, arg(), arg(), arg(), arg(), arg(), arg("updates") = 0);
}
