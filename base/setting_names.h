// The names of the daemon's settings. The library needs them to choose a private daemon, but does
// not link config/, which checks at compile time that this list matches its own.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

namespace gradbus {

struct SettingName {
  std::string_view name;
  bool is_path = false;
};

inline constexpr auto kSettingNames = std::to_array<SettingName>({
    {"socket", true},
    {"threads"},
    {"chunk-size"},
    {"drain-timeout"},
    {"nccl", true},
    {"gpu-timeout"},
    {"gpu-buffer-size"},
    {"always-nccl"},
    {"always-copy"},
    {"require-gpu"},
    {"max-clients"},
    {"max-groups"},
    {"max-buffers"},
    {"max-mapped-bytes"},
    {"max-gpu-bytes"},
    {"max-descriptors"},
    {"max-queued-tensors"},
    {"interface"},
    {"peer-port"},
    {"peer-timeout"},
    {"node-name"},
    {"host-transport"},
    {"tls-cert", true},
    {"tls-key", true},
    {"tls-ca", true},
    {"trusted-network"},
    {"single-node"},
    {"admin-group"},
    {"control-address"},
    {"control-tls-cert", true},
    {"control-tls-key", true},
    {"control-tls-ca", true},
    {"metrics-address"},
    {"log-level"},
    {"log-format"},
});

// Returns a setting's environment variable, such as GRADBUS_CHUNK_SIZE for chunk-size.
inline std::string SettingVariable(std::string_view name) {
  std::string variable(name);
  std::ranges::transform(variable, variable.begin(),
                         [](char letter) { return letter == '-' ? '_' : letter - 'a' + 'A'; });
  return "GRADBUS_" + variable;
}

}  // namespace gradbus
