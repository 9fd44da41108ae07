// Evaluates an MLX graph without its arithmetic, and says what a GPU would have launched for it.
//
// Each result gets a buffer of zeros that is never touched, so a model of any size fits. Views, strides
// and the reuse of buffers are as in MLX, since they decide what is copied. Token ids are really computed.
#include <malloc.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "mlx/primitives.h"
#include "mlx/transforms.h"
#include "mlx/utils.h"

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;
using Names = std::unordered_set<std::string>;

namespace {

const Names VIEWS = {"AsStrided", "Broadcast", "CustomTransforms", "Depends", "ExpandDims",
                     "Slice",     "Split",     "Squeeze",          "StopGradient", "Transpose"};
const Names RESHAPES = {"Reshape", "Flatten", "Unflatten", "View"};
constexpr size_t FEW = 4096;  // elements

// An operation that only Metal has. With `dense`, MLX first copies any input that has gaps.
struct Opaque : mx::Primitive {
  Opaque(std::string label, bool dense)
      : Primitive(mx::to_stream(mx::Device(mx::Device::cpu))), label(std::move(label)), dense(dense) {}
  void eval_cpu(const Arrays&, Arrays&) override { throw std::runtime_error(label + " was really evaluated"); }
  void eval_gpu(const Arrays& in, Arrays& out) override { eval_cpu(in, out); }
  const char* name() const override { return label.c_str(); }
  std::string label;
  bool dense;
};

auto& written_by = *new std::unordered_map<const void*, int>;  // each live buffer's evaluation
size_t active = 0, peak = 0;                                   // bytes
auto& books = *new std::mutex;  // for those, since MLX's own thread may be the last to hold a buffer
int evaluation = 0;
std::vector<std::string> launches;

// MLX's CPU buffers begin with their size. Large ones are never written, so they can be used again.
mx::allocator::Data zeros(size_t bytes) {
  static auto& spare = *new std::unordered_multimap<size_t, void*>;
  const std::lock_guard lock(books);
  auto used = spare.extract(bytes);
  auto* buffer = static_cast<size_t*>(used ? used.mapped() : calloc(bytes + sizeof(size_t), 1));
  peak = std::max(peak, active += *buffer = bytes);
  written_by[buffer] = evaluation;
  return {mx::allocator::Buffer(buffer), [bytes](mx::allocator::Buffer b) {
            const std::lock_guard lock(books);
            active -= bytes, written_by.erase(b.ptr());
            if (bytes > 8 * FEW) spare.emplace(bytes, b.ptr());
            else free(b.ptr());
          }};
}

// As "name|inputs|outputs". An array is "itemsize,bytes to move,shape", with no bytes if it came before.
void launch(std::string text, const Arrays& inputs, const Arrays& outputs) {
  for (const Arrays* arrays : {&inputs, &outputs}) {
    text += '|';
    for (auto a = arrays->begin(); a != arrays->end(); a++) {
      const bool again = std::any_of(arrays->begin(), a, [&](auto& b) { return b.id() == a->id(); });
      text += std::to_string(a->itemsize()) + ',';
      text += std::to_string(again ? 0 : std::min(a->size(), a->data_size()) * a->itemsize());
      for (int size : a->shape()) text += ',' + std::to_string(size);
      text += ' ';
    }
  }
  launches.push_back(std::move(text));
}

// Whether each axis of the result lies within a run of evenly spaced elements.
bool reshapes_freely(const mx::array& in, const mx::array& out) {
  if (in.flags().row_contiguous || !in.size()) return true;
  std::unordered_set<size_t> cuts;
  size_t inner = 1;
  for (int axis = out.ndim(); axis--;) cuts.insert(inner *= out.shape(axis));
  int64_t next = -1;
  inner = 1;
  for (int axis = in.ndim(); axis--;) {
    if (in.shape(axis) == 1) continue;
    if (next >= 0 && in.strides(axis) != next && !cuts.count(inner)) return false;
    next = in.strides(axis) * in.shape(axis), inner *= in.shape(axis);
  }
  return in.itemsize() == out.itemsize();
}

bool are_ids(const Arrays& arrays) {
  return std::all_of(arrays.begin(), arrays.end(),
                     [](auto& a) { return a.size() <= FEW && !mx::issubdtype(a.dtype(), mx::floating); });
}

void evaluate(mx::array& node) {
  mx::Primitive& op = node.primitive();
  const Arrays& inputs = node.inputs();
  Arrays outputs = node.outputs();
  mx::array& out = outputs[0];
  const auto* opaque = dynamic_cast<Opaque*>(&op);
  const auto* fused = dynamic_cast<mx::Compiled*>(&op);
  const std::string name = fused ? "Compiled " + fused->lib_name() : op.name();

  if (VIEWS.count(name) || (RESHAPES.count(name) && reshapes_freely(inputs[0], out))) {
    op.eval_cpu(inputs, outputs);
  } else if (name == "Contiguous" && inputs[0].flags().row_contiguous &&
             inputs[0].buffer_size() <= out.nbytes() + 16384) {
    out.copy_shared_buffer(inputs[0]);
  } else if (name == "Script") {  // its last input, once the others are there
    out.set_data(zeros(out.nbytes()));
    memcpy(out.data<char>(), inputs.back().data<char>(), out.nbytes());
  } else if (!opaque && are_ids(inputs) && are_ids(outputs)) {
    launches.push_back(name + "||");
    mx::eval(node);
    const mx::array real(out.shape(), out.dtype(), nullptr, {});
    const_cast<mx::array&>(real).copy_shared_buffer(out);
    const size_t bytes = out.data_size() * out.itemsize();
    out.set_data(zeros(bytes), real.data_size(), real.strides(), real.flags());
    memcpy(out.data<char>(), real.data<char>(), bytes);
  } else if (name == "SliceUpdate") {  // in place, unless something else still needs the old buffer
    const mx::array& old = inputs[0];
    const bool alone = old.data_shared_ptr().use_count() == 1 && old.flags().row_contiguous;
    if (alone) out.copy_shared_buffer(old);
    else out.set_data(zeros(out.nbytes())), launch("Copy", {old}, {out});
    launch(name, {inputs[1]}, {inputs[1]});
  } else {
    for (auto& in : inputs)
      if (opaque && opaque->dense && !in.flags().row_contiguous) launch("Copy", {in}, {in});
    for (auto& each : outputs) each.set_data(zeros(each.nbytes()));
    // Zeros agree with zeros, so a comparison of results holds.
    if (out.dtype() == mx::bool_ && out.size() <= (name == "LessEqual" ? FEW : 1))
      memset(out.data<bool>(), true, out.size());
    launch(name, inputs, outputs);
  }
  for (auto& each : outputs) each.set_status(mx::array::available);
  outputs.clear();
  if (node.has_primitive()) node.detach();
}

// Returns the launches, this evaluation's number, and that of the last one that these arrays wait for.
std::tuple<std::vector<std::string>, int, int> run(Arrays wanted) {
  evaluation++;
  Arrays stack(wanted.rbegin(), wanted.rend());
  while (!stack.empty()) {
    mx::array node = stack.back();
    const size_t height = stack.size();
    if (node.status() == mx::array::unscheduled) {
      if (!node.has_primitive()) throw std::invalid_argument("an array of a trace has no value");
      for (auto in = node.inputs().rbegin(); in != node.inputs().rend(); in++)
        if (in->status() == mx::array::unscheduled) stack.push_back(*in);
      if (stack.size() > height) continue;
      evaluate(node);
    }
    stack.pop_back();
  }
  int last = 0;
  const std::lock_guard lock(books);
  for (auto& a : wanted)
    if (auto found = written_by.find(a.buffer().ptr()); found != written_by.end()) last = std::max(last, found->second);
  return {std::exchange(launches, {}), evaluation, last};
}

Arrays operation(std::string label, const Arrays& inputs, const std::vector<std::vector<int>>& sizes,
                 const std::vector<mx::Dtype>& types, bool dense) {
  std::vector<mx::Shape> shapes;
  for (auto& size : sizes) shapes.emplace_back(size.begin(), size.end());
  return mx::array::make_arrays(shapes, types, std::make_shared<Opaque>(label, dense), inputs);
}

}  // namespace

NB_MODULE(mlx_mtp_graph, module) {
  mallopt(M_MMAP_THRESHOLD, 1 << 17);  // so that large buffers are fresh pages, and need no clearing
  module.def("run", &run);
  module.def("operation", &operation);
  module.def("active_memory", [] { return active; });
  module.def("peak_memory", [] { return peak; });
  module.def("reset_peak_memory", [] { peak = active; });
}
