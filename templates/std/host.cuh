// Stands for a standard header that only host code uses, since that code is left out.
#pragma once

#include <cstdint>
