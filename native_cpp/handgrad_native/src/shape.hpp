// A parameter's name and shape. A bias is one row.
#pragma once

#include <array>

#include "common.hpp"

struct Shape {
    const char* name;
    Index rows, columns;
    Index fan_in; // how many inputs its layer sums
};
