// Stands for a header whose device functions the compilers have without it, such as assert.
#pragma once

#include <cstddef>
