/* All that a program built against warpfit.h relies on. This file compiles only while it holds,
 * and tests/python/core/test_c_surface.py checks that it leaves nothing out.
 *
 * Lines may be added. None may change, but for the size of a struct that GROWS.
 */

#include <warpfit/warpfit.h>

#define HOLDS(condition) _Static_assert(condition, #condition)
#define SAME(a, b) __builtin_types_compatible_p(a, b)
#define MEMBER(type, name) (((type*)0)->name)

#define VALUE(name, value) HOLDS((name) == (value))
#define ENUM(type) HOLDS(sizeof(type) == 4)
#define FUNCTION(name, result, ...) HOLDS(SAME(__typeof__(name), result(__VA_ARGS__)))
#define CALLBACK(type, result, ...) HOLDS(SAME(type, result (*)(__VA_ARGS__)))
#define FIELD(type, offset, name, field_type) \
  HOLDS(offsetof(type, name) == (offset) && SAME(__typeof__(MEMBER(type, name)), field_type))
#define FIXED(type, bytes) HOLDS(sizeof(type) == (bytes))
/* A field that was added in padding at the end would not show in `size`. */
#define GROWS(type, bytes, last) \
  FIELD(type, 0, size, size_t);  \
  HOLDS(sizeof(type) == (bytes) && offsetof(type, last) + sizeof(MEMBER(type, last)) == (bytes))

VALUE(WF_MAX_RANK, 8);

ENUM(wf_status);
VALUE(WF_OK, 0);
VALUE(WF_ERROR_ARGUMENT, 1);
VALUE(WF_ERROR_LAYOUT, 2);
VALUE(WF_ERROR_TEMPLATE, 3);
VALUE(WF_ERROR_UNAVAILABLE, 4);
VALUE(WF_ERROR_DEVICE, 5);
VALUE(WF_ERROR_OUT_OF_MEMORY, 6);
VALUE(WF_ERROR_FROZEN, 7);
VALUE(WF_ERROR_INTERNAL, 8);

FUNCTION(wf_last_error, const char*, void);
FUNCTION(wf_version, const char*, void);

/* ---- Tensors ---- */

VALUE(WF_CPU, 1);
VALUE(WF_CUDA, 2);
VALUE(WF_INT, 0);
VALUE(WF_UINT, 1);
VALUE(WF_FLOAT, 2);
VALUE(WF_BFLOAT, 4);
VALUE(WF_BOOL, 6);
VALUE(WF_FLOAT8_E4M3, 10);
VALUE(WF_FLOAT8_E5M2, 12);

FIXED(wf_device, 8);
FIELD(wf_device, 0, type, int32_t);
FIELD(wf_device, 4, index, int32_t);

FIXED(wf_dtype, 4);
FIELD(wf_dtype, 0, code, uint8_t);
FIELD(wf_dtype, 1, bits, uint8_t);
FIELD(wf_dtype, 2, lanes, uint16_t);

FIXED(wf_tensor, 48);
FIELD(wf_tensor, 0, data, void*);
FIELD(wf_tensor, 8, device, wf_device);
FIELD(wf_tensor, 16, ndim, int32_t);
FIELD(wf_tensor, 20, dtype, wf_dtype);
FIELD(wf_tensor, 24, shape, const int64_t*);
FIELD(wf_tensor, 32, strides, const int64_t*);
FIELD(wf_tensor, 40, byte_offset, uint64_t);

/* ---- The runtime ---- */

ENUM(wf_mode);
VALUE(WF_MODE_FROM_ENVIRONMENT, 0);
VALUE(WF_MODE_TUNE, 1);
VALUE(WF_MODE_DEFAULT, 2);
VALUE(WF_MODE_FROZEN, 3);

ENUM(wf_log_level);
VALUE(WF_LOG_WARNING, 1);
VALUE(WF_LOG_INFO, 2);
VALUE(WF_LOG_DEBUG, 3);

GROWS(wf_runtime_options, 80, interruption_context);
FIELD(wf_runtime_options, 8, cache_dir, const char*);
FIELD(wf_runtime_options, 16, bundles, const char*);
FIELD(wf_runtime_options, 24, nvrtc_dirs, const char*);
FIELD(wf_runtime_options, 32, mode, wf_mode);
FIELD(wf_runtime_options, 36, emulate, int32_t);
FIELD(wf_runtime_options, 40, tune_seconds, double);
FIELD(wf_runtime_options, 48, log, void (*)(void*, wf_log_level, const char*));
FIELD(wf_runtime_options, 56, log_context, void*);
FIELD(wf_runtime_options, 64, is_interrupted, int (*)(void*));
FIELD(wf_runtime_options, 72, interruption_context, void*);

GROWS(wf_stats, 72, graph_captures);
FIELD(wf_stats, 8, launches, uint64_t);
FIELD(wf_stats, 16, compiles, uint64_t);
FIELD(wf_stats, 24, tunes, uint64_t);
FIELD(wf_stats, 32, disk_hits, uint64_t);
FIELD(wf_stats, 40, graph_replays, uint64_t);
FIELD(wf_stats, 48, compile_seconds, double);
FIELD(wf_stats, 56, tune_seconds, double);
FIELD(wf_stats, 64, graph_captures, uint64_t);

FUNCTION(wf_runtime_create, wf_status, const wf_runtime_options*, wf_runtime**);
FUNCTION(wf_runtime_destroy, void, wf_runtime*);
FUNCTION(wf_runtime_stats, wf_status, const wf_runtime*, wf_stats*);
FUNCTION(wf_runtime_default_device, wf_status, wf_runtime*, wf_device*);
FUNCTION(wf_runtime_open_device, wf_status, wf_runtime*, wf_device);
FUNCTION(wf_nvrtc_check, wf_status, const char*);
FUNCTION(wf_runtime_diagnose, wf_status, wf_runtime*, const char**);

FUNCTION(wf_allocate, wf_status, wf_runtime*, wf_device, size_t, void**);
FUNCTION(wf_free, wf_status, wf_runtime*, wf_device, void*);
FUNCTION(wf_copy, wf_status, wf_runtime*, wf_device, void*, const void*, size_t, void*);
FUNCTION(wf_synchronize, wf_status, wf_runtime*, wf_device, void*);

/* ---- Templates ---- */

ENUM(wf_role);
VALUE(WF_ROLE_IN, 0);
VALUE(WF_ROLE_OUT, 1);
VALUE(WF_ROLE_INOUT, 2);
VALUE(WF_ROLE_SCALAR, 3);
VALUE(WF_ROLE_OPTION, 4);

GROWS(wf_parameter, 88, sorted);
FIELD(wf_parameter, 8, name, const char*);
FIELD(wf_parameter, 16, role, wf_role);
FIELD(wf_parameter, 20, optional, int32_t);
FIELD(wf_parameter, 24, list, int32_t);
FIELD(wf_parameter, 28, reserved, int32_t);
FIELD(wf_parameter, 32, dtypes, const char*);
FIELD(wf_parameter, 40, default_value, double);
FIELD(wf_parameter, 48, axes, const char* const*);
FIELD(wf_parameter, 56, low, const char*);
FIELD(wf_parameter, 64, high, const char*);
FIELD(wf_parameter, 72, ndim, int32_t);
FIELD(wf_parameter, 76, folds, int32_t);
FIELD(wf_parameter, 80, strided, int32_t);
FIELD(wf_parameter, 84, sorted, int32_t);

FIXED(wf_file, 16);
FIELD(wf_file, 0, name, const char*);
FIELD(wf_file, 8, text, const char*);

FUNCTION(wf_builtin_name, const char*, size_t);
FUNCTION(wf_template_builtin, wf_status, wf_runtime*, const char*, wf_template**);
FUNCTION(wf_template_open, wf_status, wf_runtime*, const char*, wf_template**);
FUNCTION(wf_template_parse, wf_status, wf_runtime*, const char*, const char*, wf_template**);
FUNCTION(wf_template_destroy, void, wf_template*);
FUNCTION(wf_template_parameter, const wf_parameter*, const wf_template*, size_t);
FUNCTION(wf_template_generated, wf_status, wf_runtime*, const wf_file*, size_t, wf_template**);
FUNCTION(wf_template_cached, wf_status, wf_runtime*, const char*, wf_template**);
FUNCTION(wf_template_header, const char*, const wf_template*, size_t);
FUNCTION(wf_template_evaluate, wf_status, const wf_template*, const char*, const char* const*,
         const int64_t*, size_t, int64_t*);

/* ---- Calls ---- */

ENUM(wf_arg_kind);
VALUE(WF_ARG_NONE, 0);
VALUE(WF_ARG_TENSOR, 1);
VALUE(WF_ARG_LIST, 2);
VALUE(WF_ARG_INT, 3);
VALUE(WF_ARG_FLOAT, 4);

FIXED(wf_arg, 16);
FIELD(wf_arg, 0, kind, wf_arg_kind);
FIELD(wf_arg, 4, count, uint32_t);
FIELD(wf_arg, 8, value.tensor, const wf_tensor*);
FIELD(wf_arg, 8, value.integer, int64_t);
FIELD(wf_arg, 8, value.real, double);

ENUM(wf_tuning);
VALUE(WF_TUNING_WITHIN_BUDGET, 0);
VALUE(WF_TUNING_NEVER, 1);
VALUE(WF_TUNING_NOW, 2);

GROWS(wf_call_options, 48, reserved);
FIELD(wf_call_options, 8, stream, void*);
FIELD(wf_call_options, 16, allocate, void* (*)(void*, size_t));
FIELD(wf_call_options, 24, allocate_context, void*);
FIELD(wf_call_options, 32, configuration, const char*);
FIELD(wf_call_options, 40, tuning, int32_t);
FIELD(wf_call_options, 44, reserved, int32_t);

FIXED(wf_output, 72);
FIELD(wf_output, 0, dtype, wf_dtype);
FIELD(wf_output, 4, ndim, int32_t);
FIELD(wf_output, 8, shape, int64_t[8]);

FUNCTION(wf_call, wf_status, wf_template*, const wf_arg*, size_t, const wf_call_options*);
FUNCTION(wf_template_output, wf_status, const wf_template*, const wf_arg*, size_t, size_t,
         wf_output*);
FUNCTION(wf_template_configurations, wf_status, wf_template*, const wf_arg*, size_t, const char**);
FUNCTION(wf_template_selected, wf_status, wf_template*, const wf_arg*, size_t, const char**);
FUNCTION(wf_template_compile, wf_status, wf_template*, const wf_arg*, size_t, const char*);

/* ---- What a search finds ---- */

GROWS(wf_inspect_options, 32, arch);
FIELD(wf_inspect_options, 8, key, const char*);
FIELD(wf_inspect_options, 16, device, wf_device);
FIELD(wf_inspect_options, 24, arch, const char*);

GROWS(wf_candidate, 88, cubin_bytes);
FIELD(wf_candidate, 8, configuration, const char*);
FIELD(wf_candidate, 16, loss, const char*);
FIELD(wf_candidate, 24, seconds, double);
FIELD(wf_candidate, 32, registers, int32_t);
FIELD(wf_candidate, 36, spilled_bytes, int32_t);
FIELD(wf_candidate, 40, shared_bytes, int64_t);
FIELD(wf_candidate, 48, occupancy, double);
FIELD(wf_candidate, 56, source, const char*);
FIELD(wf_candidate, 64, ptx, const char*);
FIELD(wf_candidate, 72, cubin, const void*);
FIELD(wf_candidate, 80, cubin_bytes, size_t);

GROWS(wf_inspection, 96, count);
FIELD(wf_inspection, 8, key, const char*);
FIELD(wf_inspection, 16, device, const char*);
FIELD(wf_inspection, 24, sizes, const char*);
FIELD(wf_inspection, 32, bytes, double);
FIELD(wf_inspection, 40, flops, double);
FIELD(wf_inspection, 48, peak_bytes, double);
FIELD(wf_inspection, 56, peak_flops, double);
FIELD(wf_inspection, 64, winner, const char*);
FIELD(wf_inspection, 72, stored_winner, const char*);
FIELD(wf_inspection, 80, candidates, const wf_candidate* const*);
FIELD(wf_inspection, 88, count, size_t);

CALLBACK(wf_inspection_visitor, void, void*, const wf_inspection*);
FUNCTION(wf_template_inspect, wf_status, wf_template*, const wf_inspect_options*,
         wf_inspection_visitor, void*);

/* ---- A template against a library call ---- */

ENUM(wf_verdict);
VALUE(WF_VERDICT_NONE, 0);
VALUE(WF_VERDICT_TEMPLATE, 1);
VALUE(WF_VERDICT_LIBRARY, 2);
VALUE(WF_VERDICT_MISMATCH, 3);

GROWS(wf_contest, 64, sustained_ms);
FIELD(wf_contest, 8, name, const char*);
FIELD(wf_contest, 16, stream, void*);
FIELD(wf_contest, 24, run_library, wf_status (*)(void*));
FIELD(wf_contest, 32, check_library, wf_status (*)(void*));
FIELD(wf_contest, 40, run_template, wf_status (*)(void*));
FIELD(wf_contest, 48, context, void*);
FIELD(wf_contest, 56, counts_host_time, int32_t);
FIELD(wf_contest, 60, sustained_ms, int32_t);

FUNCTION(wf_verdict_find, wf_status, wf_runtime*, const char*, wf_verdict*);
FUNCTION(wf_template_contest, wf_status, wf_template*, const wf_arg*, size_t, const wf_contest*,
         wf_verdict*);

/* ---- Regions ---- */

CALLBACK(wf_region_body, wf_status, void*, void*);
FUNCTION(wf_region_create, wf_status, wf_runtime*, wf_device, wf_region**);
FUNCTION(wf_region_reset, wf_status, wf_region*);
FUNCTION(wf_region_destroy, void, wf_region*);
FUNCTION(wf_region_run, wf_status, wf_region*, const wf_tensor*, size_t, wf_region_body, void*,
         void*);

/* ---- Exported models ---- */

GROWS(wf_port, 40, ndim);
FIELD(wf_port, 8, name, const char*);
FIELD(wf_port, 16, role, wf_role);
FIELD(wf_port, 20, dtype, wf_dtype);
FIELD(wf_port, 24, axes, const char* const*);
FIELD(wf_port, 32, ndim, size_t);

FIXED(wf_binding, 16);
FIELD(wf_binding, 0, name, const char*);
FIELD(wf_binding, 8, tensor, const wf_tensor*);

FIXED(wf_prompt, 16);
FIELD(wf_prompt, 0, tokens, const int64_t*);
FIELD(wf_prompt, 8, count, size_t);

GROWS(wf_session_options, 40, context);
FIELD(wf_session_options, 8, stream, void*);
FIELD(wf_session_options, 16, allocate, void* (*)(void*, size_t));
FIELD(wf_session_options, 24, free, void (*)(void*, void*));
FIELD(wf_session_options, 32, context, void*);

GROWS(wf_generate_options, 120, context);
FIELD(wf_generate_options, 8, prompts, const wf_prompt*);
FIELD(wf_generate_options, 16, count, size_t);
FIELD(wf_generate_options, 24, max_new_tokens, int64_t);
FIELD(wf_generate_options, 32, temperature, double);
FIELD(wf_generate_options, 40, top_k, int64_t);
FIELD(wf_generate_options, 48, top_p, double);
FIELD(wf_generate_options, 56, min_p, double);
FIELD(wf_generate_options, 64, repetition_penalty, double);
FIELD(wf_generate_options, 72, seed, uint64_t);
FIELD(wf_generate_options, 80, end_tokens, const int64_t*);
FIELD(wf_generate_options, 88, end_token_count, size_t);
FIELD(wf_generate_options, 96, on_token, int (*)(void*, size_t, int64_t));
FIELD(wf_generate_options, 104, is_cancelled, int (*)(void*));
FIELD(wf_generate_options, 112, context, void*);

FUNCTION(wf_model_open, wf_status, wf_runtime*, const char*, wf_device, wf_model**);
FUNCTION(wf_model_destroy, void, wf_model*);
FUNCTION(wf_model_port, const wf_port*, const wf_model*, size_t);
FUNCTION(wf_model_output, wf_status, const wf_model*, const wf_binding*, size_t, const char*,
         wf_output*);
FUNCTION(wf_session_create, wf_status, wf_model*, const wf_session_options*, wf_session**);
FUNCTION(wf_session_destroy, void, wf_session*);
FUNCTION(wf_session_run, wf_status, wf_session*, const wf_binding*, size_t);
FUNCTION(wf_session_generate, wf_status, wf_session*, const wf_generate_options*);

/* ---- Deployment ---- */

GROWS(wf_prewarm_options, 80, lengths);
FIELD(wf_prewarm_options, 8, workload, const char*);
FIELD(wf_prewarm_options, 16, bundle, const char*);
FIELD(wf_prewarm_options, 24, device, wf_device);
FIELD(wf_prewarm_options, 32, archs, const char*);
FIELD(wf_prewarm_options, 40, templates, wf_template* const*);
FIELD(wf_prewarm_options, 48, template_count, size_t);
FIELD(wf_prewarm_options, 56, progress, wf_status (*)(void*, const char*, size_t, size_t));
FIELD(wf_prewarm_options, 64, progress_context, void*);
FIELD(wf_prewarm_options, 72, lengths, const char*);

CALLBACK(wf_program_visitor, void, void*, const void*, size_t);
FUNCTION(wf_program_save, wf_status, wf_runtime*, const char*, const void*, size_t);
FUNCTION(wf_program_load, wf_status, wf_runtime*, const char*, wf_program_visitor, void*);

GROWS(wf_cache_record, 112, data_bytes);
FIELD(wf_cache_record, 8, key, const char*);
FIELD(wf_cache_record, 16, is_winner, int32_t);
FIELD(wf_cache_record, 24, bytes, uint64_t);
FIELD(wf_cache_record, 32, problem, const char*);
FIELD(wf_cache_record, 40, name, const char*);
FIELD(wf_cache_record, 48, target, const char*);
FIELD(wf_cache_record, 56, call, const char*);
FIELD(wf_cache_record, 64, configuration, const char*);
FIELD(wf_cache_record, 72, seconds, double);
FIELD(wf_cache_record, 80, default_seconds, double);
FIELD(wf_cache_record, 88, kind, const char*);
FIELD(wf_cache_record, 96, data, const void*);
FIELD(wf_cache_record, 104, data_bytes, size_t);

CALLBACK(wf_cache_visitor, void, void*, const wf_cache_record*);
FUNCTION(wf_template_workload_line, wf_status, const wf_template*, const wf_arg*, size_t,
         const char**);
FUNCTION(wf_prewarm, wf_status, wf_runtime*, const wf_prewarm_options*);
FUNCTION(wf_cache_inspect, wf_status, const char*, wf_cache_visitor, void*);
FUNCTION(wf_cache_merge, wf_status, const char* const*, size_t, const char*);
FUNCTION(wf_cache_prune, wf_status, const char*, uint64_t);
