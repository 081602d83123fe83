#pragma once

#include <string>

namespace gradbus {

// The three PEM files of one end of mutual TLS, as their paths or as their contents.
struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string authority;
};

}  // namespace gradbus
