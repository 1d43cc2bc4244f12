#pragma once

#include <map>
#include <string>
#include <string_view>

#include "runtime/spec/declaration.hpp"

// What a tool must know of a declaration in order to make arguments for it.
namespace warpfit::core {

/// The dtypes that a type may stand for, such as "f32 bf16", with "*" for any.
std::string allowed_dtypes(const Declaration& declaration, const Type& type);

/// Throws WF_ERROR_ARGUMENT if the expression needs a value that is neither given nor that of a
/// `let` which can be worked out, and WF_ERROR_TEMPLATE if it does not parse.
int64_t evaluate(const Declaration& declaration, std::string_view expression,
                 const std::map<std::string, int64_t>& given);

}  // namespace warpfit::core
