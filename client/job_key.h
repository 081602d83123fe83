// The job key is a secret that a user has on every node. It keeps strangers out of the jobs that
// have no ticket, and makes a ticket useless to whoever reads it on its way to another node.
#pragma once

#include <string>

namespace gradbus::client {

// Returns $GRADBUS_JOB_KEY, or else the text of ~/.config/gradbus/job-key, or else nothing. Throws
// if that is no fit key.
std::string FindJobKey();

// Does the same, but makes the file if there is no key. Throws if it cannot.
std::string FindOrCreateJobKey();

}  // namespace gradbus::client
