// Bindings for the ops of gated_delta.h.
#pragma once

#include "bind_paged_state.h"
