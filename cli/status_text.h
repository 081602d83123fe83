#pragma once

#include <string>

#include "proto/control.pb.h"

namespace gradbus::cli {

// The status as people read it. Names are quoted and escaped, so they cannot steer a terminal.
std::string StatusText(const v1::GetStatusResponse& status, const std::string& socket);

}  // namespace gradbus::cli
