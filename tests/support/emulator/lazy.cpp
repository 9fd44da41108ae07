// Puts a Python function into MLX's lazy graph, as mx.fast.metal_kernel does with a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "mlx/compile.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

namespace {

// Each array's address, shape, strides in elements, and the size of an element.
auto places(const Arrays& arrays) {
  std::vector<std::tuple<uintptr_t, std::vector<int>, std::vector<int64_t>, size_t>> all;
  for (auto& a : arrays)
    all.push_back({uintptr_t(a.data<char>()), {a.shape().begin(), a.shape().end()},
                   {a.strides().begin(), a.strides().end()}, a.itemsize()});
  return all;
}

struct Launch : mx::Primitive {
  Launch(nanobind::object run) : Primitive(mx::to_stream(mx::Device(mx::Device::cpu))), run(run.release()) {}
  ~Launch() override {
    if (!nanobind::is_alive()) return;  // a trace may outlive the interpreter
    nanobind::gil_scoped_acquire lock;
    run.dec_ref();
  }
  // It runs on the thread that evaluates, so that its errors reach the caller, as a GPU's do.
  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (auto& out : outputs) out.set_data(mx::allocator::malloc(out.nbytes()));
    mx::synchronize(stream());
    nanobind::gil_scoped_acquire lock;
    run(places(inputs), places(outputs));
  }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }
  const char* name() const override { return "EmulatedKernel"; }
  nanobind::handle run;
};

}  // namespace

NB_MODULE(mlx_mtp_lazy, module) {
  module.def("fuse", [](bool on) { mx::set_compile_mode(on ? mx::CompileMode::enabled : mx::CompileMode::no_fuse); });
  module.def("launch", [](nanobind::object run, const Arrays& inputs, const std::vector<std::vector<int>>& sizes,
                          const std::vector<mx::Dtype>& types) {
    std::vector<mx::Shape> shapes;
    for (auto& size : sizes) shapes.emplace_back(size.begin(), size.end());
    return mx::array::make_arrays(shapes, types, std::make_shared<Launch>(run), inputs);
  });
}
