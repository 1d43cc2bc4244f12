#include "python/binding/model.hpp"

#include <pybind11/stl.h>

#include <map>
#include <vector>

namespace warpfit::python {
namespace {

using Tokens = std::vector<int64_t>;

/// Tensors by name, from DLPack's capsules. A capsule starts with a DLTensor.
class Bindings {
 public:
  explicit Bindings(std::map<std::string, py::capsule> capsules) : capsules_(std::move(capsules)) {
    for (const auto& [name, capsule] : capsules_)
      all.push_back({name.c_str(), capsule.get_pointer<wf_tensor>()});
  }

  std::vector<wf_binding> all;

 private:
  std::map<std::string, py::capsule> capsules_;
};

py::tuple output(const wf_model* model, const Bindings& inputs, const std::string& name) {
  wf_output found{};
  check(wf_model_output(model, inputs.all.data(), inputs.all.size(), name.c_str(), &found));
  return py::make_tuple(found.dtype.code, found.dtype.bits,
                        Tokens(found.shape, found.shape + found.ndim));
}

/// Greedily, and past any end token.
std::vector<Tokens> generate(wf_session* session, const std::vector<Tokens>& prompts,
                             int64_t count) {
  std::vector<wf_prompt> given;
  given.reserve(prompts.size());
  for (const Tokens& prompt : prompts) given.push_back({prompt.data(), prompt.size()});
  std::vector<Tokens> made(prompts.size());
  wf_generate_options options{};
  options.size = sizeof(options);
  options.prompts = given.data();
  options.count = given.size();
  options.max_new_tokens = count;
  options.end_tokens = &count;  // None of them is counted.
  options.on_token = [](void* rows, size_t row, int64_t token) {
    static_cast<std::vector<Tokens>*>(rows)->at(row).push_back(token);
    return 0;
  };
  options.context = &made;
  check(without_gil([&] { return wf_session_generate(session, &options); }));
  return made;
}

}  // namespace

Model::Model(wf_runtime* runtime, const std::string& folder, wf_device device) {
  wf_model* model = nullptr;
  check(without_gil([&] { return wf_model_open(runtime, folder.c_str(), device, &model); }));
  model_.reset(model);
  wf_session* session = nullptr;
  check(wf_session_create(model, nullptr, &session));
  session_.reset(session);
}

void Model::define(py::module_& module) {
  using Capsules = std::map<std::string, py::capsule>;
  py::class_<Model>(module, "Model")
      .def("output",
           [](const Model& self, Capsules inputs, const std::string& name) {
             return output(self.model_.get(), Bindings(std::move(inputs)), name);
           })
      .def("run",
           [](const Model& self, Capsules tensors) {
             const Bindings given(std::move(tensors));
             check(without_gil([&] {
               return wf_session_run(self.session_.get(), given.all.data(), given.all.size());
             }));
           })
      .def("generate", [](const Model& self, const std::vector<Tokens>& prompts, int64_t count) {
        return generate(self.session_.get(), prompts, count);
      });
}

}  // namespace warpfit::python
