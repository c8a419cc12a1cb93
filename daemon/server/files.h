#pragma once

#include "common/files.h"
