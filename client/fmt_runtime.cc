// Compiles fmt into the library, which may need nothing but the C runtime.
#include <fmt/format-inl.h>

// fmt's header leaves these to its compiled half.
namespace fmt::detail {
template thousands_sep_result<char> thousands_sep_impl(locale_ref);
template char decimal_point_impl(locale_ref);
}  // namespace fmt::detail
