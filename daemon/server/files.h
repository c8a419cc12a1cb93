#pragma once

#include "common/os/files.h"
