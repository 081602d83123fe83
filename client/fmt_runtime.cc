// Compiles fmt into the library, which may need nothing but the C runtime.
#include <fmt/format.h>

// No message uses a locale, and the C++ runtime's would add half to the library's size. The header
// above comes first, so that its types are those that all other files see.
#undef FMT_USE_LOCALE
#define FMT_USE_LOCALE 0  // NOLINT(modernize-macro-to-enum)
#include <fmt/format-inl.h>

// fmt's header leaves these to its compiled half.
namespace fmt::detail {
template thousands_sep_result<char> thousands_sep_impl(locale_ref);
template char decimal_point_impl(locale_ref);
bool write_loc(appender /*out*/, loc_value /*value*/, const format_specs& /*specs*/,
               locale_ref /*loc*/) {
  return false;
}
}  // namespace fmt::detail
