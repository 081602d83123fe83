#pragma once

#include "client/connection.h"
#include "client/include/gradbus.h"
#include "shm/messages.h"

namespace gradbus::client {

// Builds the join request from the options, taking what they leave out from the environment. Throws
// if they are invalid. The caller sets `channel`.
shm::Join JoinMessage(const gradbus_group_options& options, const Connection& connection);

}  // namespace gradbus::client
