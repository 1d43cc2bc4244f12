#include "runtime/plan/device.hpp"

#include <algorithm>
#include <mutex>

#include "cache/lock.hpp"
#include "runtime/spec/generate.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/profiler.hpp"
#include "runtime/support/threads.hpp"

namespace warpfit::core {
namespace {

cache::Key key_of(const Source& source, const Compiler& compiler) {
  cache::Key key = cache::Key().with(compiler.identity()).with(source.main.text);
  for (const SourceFile& header : source.headers) key = key.with(header.name).with(header.text);
  for (const std::string& option : source.options) key = key.with(option);
  return key;
}

std::string compile(Services& services, const Source& source, const Compiler& compiler) {
  if (services.mode == WF_MODE_FROZEN) {
    fail(WF_ERROR_FROZEN, "the mode is frozen, and the cache has no kernel for this call");
  }
  const ProfilerRange range("compile {}", source.main.name);
  std::string image;
  run_on_stack(stack_bytes_for(source), [&] { image = compiler.compile(source); });
  ++services.counters.compiles;
  return image;
}

Image obtain(Services& services, const std::string& name, const Source& source,
             const Compiler& compiler, const Target& target) {
  const cache::Key key = key_of(source, compiler);
  if (auto kernel = services.store.find_kernel(key)) return {key, std::move(kernel->image), false};
  cache::Kernel kernel{name, target.arch, compile(services, source, compiler)};
  return {key, services.store.publish(key, std::move(kernel)).image, true};
}

}  // namespace

size_t stack_bytes_for(const Source& source) {
  constexpr size_t kLeastBytes = size_t{16} << 20;
  constexpr size_t kBytesPerCharacter = 1024;
  size_t longest = source.main.text.size();
  for (const SourceFile& header : source.headers) longest = std::max(longest, header.text.size());
  return kLeastBytes + kBytesPerCharacter * longest;
}

cache::Key image_key(const Blueprint& blueprint, const Configuration& configuration,
                     const Compiler& compiler) {
  return key_of(generate_source(blueprint.declaration, blueprint.text, configuration), compiler);
}

Image obtain_image(Services& services, const Blueprint& blueprint,
                   const Configuration& configuration, const Compiler& compiler,
                   const Target& target) {
  const Source source = generate_source(blueprint.declaration, blueprint.text, configuration);
  return obtain(services, blueprint.text.name, source, compiler, target);
}

Plan Device::plan(const Blueprint& blueprint, const Configuration& configuration, Use use) {
  Source source = generate_source(blueprint.declaration, blueprint.text, configuration);
  if (services_.keeps_lines) source.options.emplace_back("-lineinfo");
  Image image{key_of(source, backend_->compiler()), "", false};
  std::unique_lock lock(cache::fork_safe_mutex());
  Code& code = codes_[image.key];
  std::unique_ptr<Module>& module = code.modules[static_cast<size_t>(use)];
  std::unique_ptr<Module> loaded;
  if (!module) {
    image.bytes = code.image;
    lock.unlock();
    if (image.bytes.empty()) {
      image =
          obtain(services_, blueprint.text.name, source, backend_->compiler(), backend_->target());
      loaded = load(image, source);
    } else {
      loaded = backend_->load(image.bytes);
    }
    lock.lock();
    if (!module) module = std::move(loaded);  // Another thread may have been first.
    code.image = std::move(image.bytes);
  }
  lock.unlock();
  return {blueprint.declaration, configuration, *module, image.key, image.compiled};
}

std::unique_ptr<Module> Device::load(Image& image, const Source& source) {
  if (image.compiled) return backend_->load(image.bytes);
  try {
    std::unique_ptr<Module> module = backend_->load(image.bytes);
    ++services_.counters.disk_hits;
    return module;
  } catch (const Error& error) {
    if (services_.mode == WF_MODE_FROZEN || error.status() == WF_ERROR_OUT_OF_MEMORY) throw;
    // The cache may be shared with a machine whose compiler is newer than this driver.
    services_.log(WF_LOG_DEBUG, "{}: the cached kernel does not load: {}", source.main.name,
                  error.what());
    image.bytes = compile(services_, source, backend_->compiler());
    return backend_->load(image.bytes);
  }
}

}  // namespace warpfit::core
