#include "daemon/engine/net/ucx.h"

#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "base/error.h"

namespace gradbus::engine::net {

std::vector<std::string> RdmaPorts() {
  std::vector<std::string> ports;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none)) {
      ports.push_back(
          fmt::format("{}:{}", device.path().filename().string(), port.path().filename().string()));
    }
  }
  return ports;
}

Ucx::Ucx() {
  constexpr const char* kFix = "install UCX 1.14 or later where gradbusd finds it";
  void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string_view cause = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
    Throw(ErrorCode::kUnsupported,
          "ranks on several nodes need UCX, which does not load ({:?}); {}", cause, kFix);
  }
  GRADBUS_UCX_FUNCTIONS(GRADBUS_FIND_FUNCTION)
  if (missing != nullptr) Throw(ErrorCode::kUnsupported, "UCX lacks {}; {}", missing, kFix);
}

Ucx::~Ucx() {
  for (const auto& [interface, context] : contexts_) ucp_cleanup(context);
}

ucp_context_h Ucx::ContextFor(const std::string& interface) {
  if (const auto found = contexts_.find(interface); found != contexts_.end()) return found->second;
  ucp_config_t* config = nullptr;
  Check(ucp_config_read(nullptr, nullptr, &config), "read its UCX_ variables");
  if (secure_getenv("UCX_NET_DEVICES") == nullptr) {
    std::string devices = interface;
    for (const std::string& port : RdmaPorts()) devices += "," + port;
    ucp_config_modify(config, "NET_DEVICES", devices.c_str());
  }
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  const ucs_status_t status =
      ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context);
  ucp_config_release(config);
  Check(status, fmt::format("start on interface {:?}", interface));
  return contexts_[interface] = context;
}

void Ucx::Check(ucs_status_t status, std::string_view action) const {
  if (status == UCS_OK) return;
  Throw(ErrorCode::kUnsupported,
        "UCX cannot {}: {}; check gradbusd's --interface and UCX_ variables, and see its log",
        action, ucs_status_string(status));
}

}  // namespace gradbus::engine::net
