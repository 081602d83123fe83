#pragma once

#include "client/connection.h"
#include "client/include/gradbus.h"
#include "shm/messages.h"

namespace gradbus::client {

// Checks the options, and takes what they leave out from the environment. Sets no channel.
shm::Join JoinMessage(const gradbus_group_options& options, const Connection& connection);

}  // namespace gradbus::client
