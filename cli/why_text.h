#pragma once

#include <string>

#include "proto/control.pb.h"

namespace gradbus::cli {

// What is wrong, the most pressing first, in one screen. Names are quoted and escaped.
std::string WhyText(const v1::DiagnoseResponse& diagnosis);

}  // namespace gradbus::cli
