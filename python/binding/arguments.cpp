#include "python/binding/arguments.hpp"

#include <cstddef>
#include <cstring>
#include <string>
#include <utility>

namespace warpfit::python {
namespace {

namespace py = pybind11;

static_assert(sizeof(wf_tensor) == sizeof(DLTensor) &&
              offsetof(wf_tensor, strides) == offsetof(DLTensor, strides));

/// The table with which a type's tensors can be read without a Python call, if it has one.
const DLPackExchangeAPI* exchange_of(PyTypeObject* type) {
  static std::vector<std::pair<PyTypeObject*, const DLPackExchangeAPI*>> known;
  for (const auto& [seen, exchange] : known) {
    if (seen == type) return exchange;
  }
  const py::handle owner(reinterpret_cast<PyObject*>(type));
  const py::object capsule = py::getattr(owner, "__dlpack_c_exchange_api__", py::none());
  const DLPackExchangeAPI* exchange = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    exchange = py::capsule(capsule).get_pointer<DLPackExchangeAPI>();
    const bool usable = exchange->header.version.major == DLPACK_MAJOR_VERSION &&
                        exchange->dltensor_from_py_object_no_sync != nullptr;
    if (!usable) exchange = nullptr;
  }
  owner.inc_ref();  // Or another type could take its address.
  return known.emplace_back(type, exchange).second;
}

py::object arrays_function(const char* name) {
  return py::module_::import("warpfit._core.arrays").attr(name);
}

[[noreturn]] void refuse(const wf_parameter& parameter, const char* wanted, py::handle value) {
  throw py::type_error(std::string("argument '") + parameter.name + "' must be " + wanted +
                       ", but got " + Py_TYPE(value.ptr())->tp_name);
}

/// In place of the array library's own error, which names no argument and may hold a C++ backtrace.
[[noreturn]] void refuse_export(const wf_parameter& parameter, const py::error_already_set& error) {
  if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_BufferError)) throw error;
  const std::string cause = py::str(error.value());
  throw py::type_error(
      std::string("argument '") + parameter.name +
      "' has no memory that a kernel can use: " + cause.substr(0, cause.find('\n')));
}

/// PyTorch may leave a negation to the readers of a view, as in `z.conj().imag`, and DLPack cannot
/// say so. Such a view skips every other element, so dense rows are spared the question.
bool is_negated(py::handle value, const DLTensor& view) {
  const int last = view.ndim - 1;
  if (last >= 0 && view.shape[last] > 1 && (view.strides == nullptr || view.strides[last] == 1))
    return false;
  static const py::handle name = PyUnicode_InternFromString("is_neg");
  const py::object method = py::getattr(value, name, py::none());
  return !method.is_none() && method().cast<bool>();
}

wf_arg number(const wf_parameter& parameter, py::handle value) {
  const bool is_plain = PyFloat_Check(value.ptr()) != 0 || PyLong_Check(value.ptr()) != 0;
  // A tensor converts to a number too, but would wait for its device to do so.
  if (!is_plain && (PyNumber_Check(value.ptr()) == 0 || py::hasattr(value, "__dlpack__")))
    refuse(parameter, "a number", value);
  const wf_arg arg = PyIndex_Check(value.ptr()) != 0
                         ? wf_arg{WF_ARG_INT, 0, {.integer = PyLong_AsLongLong(value.ptr())}}
                         : wf_arg{WF_ARG_FLOAT, 0, {.real = PyFloat_AsDouble(value.ptr())}};
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  return arg;
}

}  // namespace

Arguments::Arguments(std::span<const wf_parameter> parameters, const py::tuple& values)
    : size_(values.size()) {
  if (size_ > parameters.size()) {
    throw py::type_error("the template takes " + std::to_string(parameters.size()) +
                         " arguments, but got " + std::to_string(size_));
  }
  for (size_t i = 0; i < size_; ++i) {
    args_[i] = convert(parameters[i], PyTuple_GET_ITEM(values.ptr(), i), tensors_[i]);
  }
}

Arguments::~Arguments() {
  if (workspace_ != nullptr) workspace_->deleter(workspace_);
}

wf_arg Arguments::convert(const wf_parameter& parameter, py::handle value, wf_tensor& storage) {
  if (value.is_none()) return {};
  if (parameter.role >= WF_ROLE_SCALAR) return number(parameter, value);
  if (parameter.list == 0) {
    borrow(parameter, value, storage);
    return {WF_ARG_TENSOR, 1, {.tensor = &storage}};
  }
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value))
    refuse(parameter, "a list of tensors", value);
  // A copy, since another thread may change the list while the call runs.
  const py::tuple members(py::reinterpret_borrow<py::object>(value));
  owners_.push_back(members);
  std::vector<wf_tensor>& list = lists_.emplace_back(members.size());
  for (size_t i = 0; i < list.size(); ++i)
    borrow(parameter, PyTuple_GET_ITEM(members.ptr(), i), list[i]);
  return {WF_ARG_LIST, static_cast<uint32_t>(list.size()), {.tensor = list.data()}};
}

void Arguments::borrow(const wf_parameter& parameter, py::handle value, wf_tensor& tensor) {
  const DLPackExchangeAPI* exchange = exchange_of(Py_TYPE(value.ptr()));
  DLTensor view;
  try {
    if (exchange == nullptr) {
      view = borrow_capsule(parameter, value);
    } else if (exchange->dltensor_from_py_object_no_sync(value.ptr(), &view) != 0) {
      throw py::error_already_set();
    }
  } catch (const py::error_already_set& error) {
    refuse_export(parameter, error);
  }
  if (is_negated(value, view)) {
    if (parameter.role != WF_ROLE_IN) refuse(parameter, "free of a pending negation", value);
    const py::object resolved = owners_.emplace_back(value.attr("resolve_neg")());
    return borrow(parameter, resolved, tensor);
  }
  if (view.device.device_type == kDLCUDAHost) view.device = {kDLCPU, 0};
  std::memcpy(&tensor, &view, sizeof(tensor));
  if (first_tensor_) return;
  first_tensor_ = value;
  device_ = view.device;
  exchange_ = exchange;
}

const DLTensor& Arguments::borrow_capsule(const wf_parameter& parameter, py::handle value) {
  if (!py::hasattr(value, "__dlpack__")) refuse(parameter, "a tensor", value);
  // The capsule is left unconsumed, so that it releases the tensor when it dies.
  const py::capsule capsule = owners_.emplace_back(arrays_function("capsule_of")(value));
  if (std::strcmp(capsule.name(), "dltensor_versioned") != 0)
    return capsule.get_pointer<DLManagedTensor>()->dl_tensor;
  const auto* managed = capsule.get_pointer<DLManagedTensorVersioned>();
  if (parameter.role != WF_ROLE_IN && (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    refuse(parameter, "writable", value);
  }
  return managed->dl_tensor;
}

wf_call_options Arguments::options() {
  wf_call_options options{};
  options.size = sizeof(options);
  if (device_.device_type != kDLCUDA) return options;
  if (exchange_ == nullptr) {
    options.stream = PyLong_AsVoidPtr(arrays_function("stream_of")(first_tensor_).ptr());
    return options;
  }
  if (exchange_->current_work_stream(device_.device_type, device_.device_id, &options.stream) !=
      0) {
    throw py::error_already_set();
  }
  options.allocate = [](void* self, size_t bytes) {
    return static_cast<Arguments*>(self)->allocate(bytes);
  };
  options.allocate_context = this;
  return options;
}

void* Arguments::allocate(size_t bytes) noexcept {
  auto size = static_cast<int64_t>(bytes);
  DLTensor prototype{nullptr, device_, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  const auto ignore_error = [](void*, const char*, const char*) {};
  if (exchange_->managed_tensor_allocator(&prototype, &workspace_, nullptr, ignore_error) != 0)
    return nullptr;
  return static_cast<std::byte*>(workspace_->dl_tensor.data) + workspace_->dl_tensor.byte_offset;
}

}  // namespace warpfit::python
