/* warpfit's C ABI. docs/c-api.md is the guide; warpfit.hpp wraps this for C++.
 *
 * Every function may be called from any thread. None throws or aborts: a failure is a status
 * code, and wf_last_error() then names the cause. Trouble with the cache folder is only a warning.
 *
 * Compilers run on threads of warpfit's own, so a call fits a stack of 64 KiB. There are as many as
 * the CPU affinity has cores, or OMP_NUM_THREADS if that is less. A forked child can use the CPU
 * even if another thread was searching, but CUDA itself does not survive a fork. A write past
 * RLIMIT_FSIZE raises no signal.
 *
 * A later release may add functions, values to an enum, and fields to the end of a struct that
 * starts with `size`. Zero such a struct and set `size` to its sizeof. It then works with older
 * libraries too, unless it sets an option that they lack. No other struct ever changes.
 */
#ifndef WARPFIT_WARPFIT_H_
#define WARPFIT_WARPFIT_H_

#include <stddef.h>
#include <stdint.h>

#define WF_API __attribute__((visibility("default")))
#define WF_MAX_RANK 8

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum wf_status {
  WF_OK = 0,
  WF_ERROR_ARGUMENT = 1,      /* a wrong shape, dtype, device or value */
  WF_ERROR_LAYOUT = 2,        /* strides that the template cannot take; a dense copy would do */
  WF_ERROR_TEMPLATE = 3,      /* a template that does not parse or compile */
  WF_ERROR_UNAVAILABLE = 4,   /* no driver, NVRTC, host back end or suitable GPU */
  WF_ERROR_DEVICE = 5,        /* the driver failed, or emulation found a fault in a kernel */
  WF_ERROR_OUT_OF_MEMORY = 6, /* on the host or on the device */
  WF_ERROR_FROZEN = 7,        /* frozen mode, and the cache lacks this call */
  WF_ERROR_INTERNAL = 8
} wf_status;

/* The message of this thread's last failure, valid until its next. */
WF_API const char* wf_last_error(void);
/* Such as "0.1.0". */
WF_API const char* wf_version(void);

/* ---- Tensors: the layouts and codes are DLPack's, so a DLTensor* can be cast ---- */

enum { WF_CPU = 1, WF_CUDA = 2 };
enum { WF_INT = 0, WF_UINT = 1, WF_FLOAT = 2, WF_BFLOAT = 4, WF_BOOL = 6 };
enum { WF_FLOAT8_E4M3 = 10 /* with no infinity */, WF_FLOAT8_E5M2 = 12 };

typedef struct wf_device {
  int32_t type;
  int32_t index;
} wf_device;

typedef struct wf_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* always 1 */
} wf_dtype;

typedef struct wf_tensor {
  void* data;
  wf_device device;
  int32_t ndim;
  wf_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL means dense */
  uint64_t byte_offset;
} wf_tensor;

/* ---- The runtime: settings, a cache, and one back end per device ---- */

typedef struct wf_runtime wf_runtime;

typedef enum wf_mode {
  WF_MODE_FROM_ENVIRONMENT = 0, /* WARPFIT_MODE, else WF_MODE_TUNE */
  WF_MODE_TUNE = 1,
  WF_MODE_DEFAULT = 2, /* each template's default configuration; nothing is timed */
  WF_MODE_FROZEN = 3   /* nothing is compiled or tuned */
} wf_mode;

typedef enum wf_log_level { WF_LOG_WARNING = 1, WF_LOG_INFO = 2, WF_LOG_DEBUG = 3 } wf_log_level;

typedef struct wf_runtime_options {
  size_t size;
  const char* cache_dir;  /* NULL: WARPFIT_CACHE, else the user's cache folder. "": none */
  const char* bundles;    /* read-only layers, colon-separated. NULL: WARPFIT_BUNDLES */
  const char* nvrtc_dirs; /* colon-separated folders to search for NVRTC before the usual ones */
  wf_mode mode;
  int32_t emulate;     /* nonzero: CPU tensors run GPU configurations, with checks */
  double tune_seconds; /* to spend on tuning up front. 0: WARPFIT_TUNE_SECONDS, else 3 */
  void (*log)(void* context, wf_log_level level, const char* message); /* NULL: stderr */
  void* log_context;
  /* Asked between the steps of a search, on the thread whose call started it. Nonzero ends the
   * search with no winner, and the call runs the default configuration. May be NULL. */
  int (*is_interrupted)(void* context);
  void* interruption_context;
} wf_runtime_options;

typedef struct wf_stats {
  size_t size;
  uint64_t launches;       /* kernels that ran on callers' data, those in replayed graphs too */
  uint64_t compiles;       /* runs of a compiler */
  uint64_t tunes;          /* searches that ended in a winner */
  uint64_t disk_hits;      /* kernels loaded from the cache */
  uint64_t graph_replays;  /* runs of regions and sessions that were one graph launch */
  double compile_seconds;  /* spent on default configurations */
  double tune_seconds;     /* spent on searches, with the compiles of their candidates */
  uint64_t graph_captures; /* graphs that regions and sessions made */
} wf_stats;

/* Touches no driver and starts no thread. `options` may be NULL. */
WF_API wf_status wf_runtime_create(const wf_runtime_options* options, wf_runtime** runtime);
/* Templates and regions keep their runtime alive, so they may be destroyed in any order. */
WF_API void wf_runtime_destroy(wf_runtime* runtime);
WF_API wf_status wf_runtime_stats(const wf_runtime* runtime, wf_stats* stats);
/* The first GPU if there is one, else the CPU. */
WF_API wf_status wf_runtime_default_device(wf_runtime* runtime, wf_device* device);
/* Opens a device ahead of the first call on it, or says why kernels cannot run there. Unless
 * the mode is frozen, an NVRTC that is too old for warpfit or for the GPU is such a reason. */
WF_API wf_status wf_runtime_open_device(wf_runtime* runtime, wf_device device);
/* Fails if NVRTC is installed but too old. `nvrtc_dirs` is as in wf_runtime_options. Touches no
 * driver and starts no thread. */
WF_API wf_status wf_nvrtc_check(const char* nvrtc_dirs);
/* One "subject<TAB>ok|missing<TAB>detail" line each for the cache, the driver, NVRTC, every GPU
 * and the host back end. Like all text that is returned through a pointer, it is valid until this
 * thread's next call into warpfit. */
WF_API wf_status wf_runtime_diagnose(wf_runtime* runtime, const char** text);

/* ---- Memory, for programs that have no allocator for the device ---- */

WF_API wf_status wf_allocate(wf_runtime* runtime, wf_device device, size_t bytes, void** data);
WF_API wf_status wf_free(wf_runtime* runtime, wf_device device, void* data);
/* Either side may be host memory. Follows the work on `stream`, and returns when it is done. */
WF_API wf_status wf_copy(wf_runtime* runtime, wf_device device, void* to, const void* from,
                         size_t bytes, void* stream);
WF_API wf_status wf_synchronize(wf_runtime* runtime, wf_device device, void* stream);

/* ---- Templates ---- */

typedef struct wf_template wf_template;

/* The name of a built-in template, or NULL past the last. One that starts with an underscore serves
 * the Python package, and its arguments may change in any release. */
WF_API const char* wf_builtin_name(size_t index);
WF_API wf_status wf_template_builtin(wf_runtime* runtime, const char* name, wf_template** result);
WF_API wf_status wf_template_open(wf_runtime* runtime, const char* path, wf_template** result);
/* `name` stands for the file in error messages. */
WF_API wf_status wf_template_parse(wf_runtime* runtime, const char* name, const char* source,
                                   wf_template** result);
WF_API void wf_template_destroy(wf_template* kernel);

typedef struct wf_file {
  const char* name;
  const char* text;
} wf_file;

/* A template that a program has written: `files[0]`, named NAME.cu, which may include the others.
 * It has the kernels and winners that those files would have on disk. The cache keeps the texts, so
 * that wf_prewarm finds them from a workload. A name must therefore hold a hash of its text. */
WF_API wf_status wf_template_generated(wf_runtime* runtime, const wf_file* files, size_t count,
                                       wf_template** result);
/* A generated template, from the texts that the cache has kept. `name` has no ".cu". */
WF_API wf_status wf_template_cached(wf_runtime* runtime, const char* name, wf_template** result);
/* A header that the template has read from disk, but none of CUDA's, or NULL past the last. A path
 * that is not absolute starts at the template's folder. It lives as long as the template. */
WF_API const char* wf_template_header(const wf_template* kernel, size_t index);

typedef enum wf_role {
  WF_ROLE_IN = 0,
  WF_ROLE_OUT = 1,
  WF_ROLE_INOUT = 2,
  WF_ROLE_SCALAR = 3,
  WF_ROLE_OPTION = 4
} wf_role;

typedef struct wf_parameter {
  size_t size;
  const char* name;
  wf_role role;
  int32_t optional; /* may be left out */
  int32_t list;     /* takes WF_ARG_LIST */
  int32_t reserved;
  const char* dtypes;      /* those that it takes, such as "f32 bf16", where "*" stands for any */
  double default_value;    /* of an optional scalar or option */
  const char* const* axes; /* the size of each of a tensor's axes, as an expression */
  const char* low;         /* this and `high` are the expressions of values(), or NULL */
  const char* high;
  int32_t ndim;    /* of `axes` */
  int32_t folds;   /* the first axis takes any number of leading axes */
  int32_t strided; /* rows may lie apart */
  int32_t sorted;  /* the values ascend */
} wf_parameter;

/* What a call takes at `index`, or NULL past the last. It lives as long as the template. */
WF_API const wf_parameter* wf_template_parameter(const wf_template* kernel, size_t index);
/* The value of an expression of the declaration, given those of `count` dimensions, scalars and
 * options. It may use a `let` that needs no others. */
WF_API wf_status wf_template_evaluate(const wf_template* kernel, const char* expression,
                                      const char* const* names, const int64_t* values, size_t count,
                                      int64_t* result);

/* ---- Calls ---- */

typedef enum wf_arg_kind {
  WF_ARG_NONE = 0,
  WF_ARG_TENSOR = 1,
  WF_ARG_LIST = 2,
  WF_ARG_INT = 3,
  WF_ARG_FLOAT = 4
} wf_arg_kind;

typedef struct wf_arg {
  wf_arg_kind kind;
  uint32_t count; /* of the tensors in a list */
  union {
    const wf_tensor* tensor; /* one tensor, or an array of them */
    int64_t integer;
    double real;
  } value;
} wf_arg;

/* When a call may start a search, in WF_MODE_TUNE. */
typedef enum wf_tuning {
  WF_TUNING_WITHIN_BUDGET = 0,
  WF_TUNING_NEVER = 1, /* and the call counts for nothing in choosing the next search */
  WF_TUNING_NOW = 2    /* whatever the budget: for a call that a graph is about to capture */
} wf_tuning;

typedef struct wf_call_options {
  size_t size;
  void* stream; /* a CUstream; NULL is the default stream. Calls on the CPU are synchronous. */
  /* Lends workspace that stays valid for work queued on `stream` during this call, as a
   * framework's stream-ordered allocator does. It is aligned to 16 bytes. NULL: warpfit's own pool.
   */
  void* (*allocate)(void* context, size_t bytes);
  void* allocate_context;
  /* Runs this line of wf_template_configurations() instead of the winner. */
  const char* configuration;
  int32_t tuning;   /* a wf_tuning */
  int32_t reserved; /* 0 */
} wf_call_options;

/* Runs the template once on `args`, which follow the order of its declaration. Arguments past
 * `count` are WF_ARG_NONE. `options` may be NULL. A call that starts a search waits for it. It runs
 * the default instead, and stores no winner, during a capture or with no memory for scratch data.
 * A graph of your own may hold calls, if their templates live as long as it does. */
WF_API wf_status wf_call(wf_template* kernel, const wf_arg* args, size_t count,
                         const wf_call_options* options);

typedef struct wf_output {
  wf_dtype dtype;
  int32_t ndim;
  int64_t shape[WF_MAX_RANK];
} wf_output;

/* The tensor to allocate for the `out` parameter at `index`, given the other arguments. */
WF_API wf_status wf_template_output(const wf_template* kernel, const wf_arg* args, size_t count,
                                    size_t index, wf_output* output);
/* The search space for these arguments, a line such as "THREADS=128 VEC=8" for each
 * configuration, the default first. */
WF_API wf_status wf_template_configurations(wf_template* kernel, const wf_arg* args, size_t count,
                                            const char** text);
/* The configuration that a call with these arguments would run now; "" before the first call. */
WF_API wf_status wf_template_selected(wf_template* kernel, const wf_arg* args, size_t count,
                                      const char** text);
/* Compiles the default configuration for a GPU such as "sm_90" into the cache. Needs NVRTC but no
 * GPU, and reads no tensor's data or device. */
WF_API wf_status wf_template_compile(wf_template* kernel, const wf_arg* args, size_t count,
                                     const char* arch);

/* ---- What a search finds ---- */

typedef struct wf_inspect_options {
  size_t size;
  /* The call, in the words of a winner's record: "rows~4096 COLS=2560 Elem=bf16". A size may also
   * be given as "rows=5000", and a scalar by its name. */
  const char* key;
  wf_device device; /* to time on. Zeroed: the default device */
  const char* arch; /* such as "sm_90": only compile, with no device. Or NULL */
} wf_inspect_options;

/* One configuration. A number that is not known is 0, and a text NULL. */
typedef struct wf_candidate {
  size_t size;
  const char* configuration;
  const char* loss; /* why it did not win */
  double seconds;
  int32_t registers; /* this and the next three are the worst of any of its kernels */
  int32_t spilled_bytes;
  int64_t shared_bytes;
  double occupancy; /* the share of a multiprocessor's warps that it can keep resident */
  const char* source;
  const char* ptx; /* with line information, as the cubin has */
  const void* cubin;
  size_t cubin_bytes;
} wf_candidate;

typedef struct wf_inspection {
  size_t size;
  const char* key;
  const char* device;
  const char* sizes; /* at which it was timed. A search shrinks a large call */
  double bytes;      /* moved at those sizes: the `work` line's, or else those of the tensors */
  double flops;      /* the `work` line's, or 0 */
  double peak_bytes; /* a second, at the GPU's highest clocks, as is the next */
  double peak_flops;
  const char* winner;                    /* of this search */
  const char* stored_winner;             /* the cache's, which calls run */
  const wf_candidate* const* candidates; /* the default first */
  size_t count;
} wf_inspection;

/* `inspection` is valid until the visitor returns. */
typedef void (*wf_inspection_visitor)(void* context, const wf_inspection* inspection);

/* Repeats a key's search with every configuration, on invented data, and stores no winner. */
WF_API wf_status wf_template_inspect(wf_template* kernel, const wf_inspect_options* options,
                                     wf_inspection_visitor visit, void* context);

/* ---- A template against a library call, such as one of cuBLAS ---- */

typedef enum wf_verdict {
  WF_VERDICT_NONE = 0, /* they have not been timed */
  WF_VERDICT_TEMPLATE = 1,
  WF_VERDICT_LIBRARY = 2,
  WF_VERDICT_MISMATCH = 3 /* their results differ. It is stored as WF_VERDICT_LIBRARY */
} wf_verdict;

/* Callbacks run on the calling thread. Any status but WF_OK ends the work, and is returned. */
typedef struct wf_contest {
  size_t size;
  /* What the verdict is stored under: up to 128 letters, digits, '_' and '-'. It must stand for
   * the template, the call, the device and the library's version. */
  const char* name;
  void* stream;
  /* Queues the library's work on `stream`, from the inputs among the arguments. */
  wf_status (*run_library)(void* context);
  /* Does the same, and leaves the results in the outputs. NULL: `run_library` leaves them there. */
  wf_status (*check_library)(void* context);
  /* Calls the template as the program will, with WF_TUNING_NEVER. NULL: a plain wf_call. */
  wf_status (*run_template)(void* context);
  void* context;
  int32_t counts_host_time; /* nonzero: no graph will hide the cost of launching */
  /* If positive, each side is timed in runs of so many milliseconds. Work on tensor cores needs
   * that: at its power limit a card slows down, and by more for some kernels than for others. */
  int32_t sustained_ms;
} wf_contest;

/* The stored verdict. In WF_MODE_DEFAULT there is none. */
WF_API wf_status wf_verdict_find(wf_runtime* runtime, const char* name, wf_verdict* verdict);
/* Gives the stored verdict, or else times both sides and stores one. The tensors are scratch, and
 * are filled with invented data. Nothing is timed outside WF_MODE_TUNE or during a capture.
 *
 * Of some 4,096 sampled results, 95% must agree within 3%. Each side then gets the best of six
 * rounds, queued behind 64 MiB of other work unless the host's time counts. A template that takes
 * 0.6 to 1.5 times as long as the library is tuned and timed again. One that does not compile has
 * lost, and any other failure stores nothing. One process holds the contest while others wait. */
WF_API wf_status wf_template_contest(wf_template* kernel, const wf_arg* args, size_t count,
                                     const wf_contest* contest, wf_verdict* verdict);

/* ---- Regions: many calls replayed as one graph ---- */

typedef struct wf_region wf_region;

/* Queues the region's work on `stream`, which is not always the one given to wf_region_run. */
typedef wf_status (*wf_region_body)(void* context, void* stream);

WF_API wf_status wf_region_create(wf_runtime* runtime, wf_device device, wf_region** region);
WF_API void wf_region_destroy(wf_region* region);
/* Does the work of `body` once. The first run of a body with tensors of a given layout calls it
 * plainly, the second captures it, and later ones replay the graph without calling it, pointed at
 * wherever `tensors` now lie. If those two runs differ in a scalar, the body is called every time.
 * Otherwise all else that it uses, `context` included, stays as it was captured until a reset.
 *
 * A body cannot wait, so it cannot use wf_copy. If it also queues other libraries' work, or its
 * tensors overlap, it is captured again on new addresses. A region keeps the graphs of 16 layouts,
 * with their kernels and workspace but not your memory. Its first run is tuned whatever the budget,
 * since a graph fixes its configurations for good. */
WF_API wf_status wf_region_run(wf_region* region, const wf_tensor* tensors, size_t count,
                               wf_region_body body, void* context, void* stream);
/* Forgets the region's graphs, for when something that a body uses has changed. */
WF_API wf_status wf_region_reset(wf_region* region);

/* ---- Exported models: docs/export.md is the guide ---- */

typedef struct wf_model wf_model;
typedef struct wf_session wf_session;

/* Reads a folder from `warpfit export`, and puts its weights on `device`. Zeroed, that is the
 * default device. The folder holds kernels, so trust it as you would a program. */
WF_API wf_status wf_model_open(wf_runtime* runtime, const char* folder, wf_device device,
                               wf_model** model);
/* Sessions keep their model alive. */
WF_API void wf_model_destroy(wf_model* model);

/* A tensor that the caller gives to a run. */
typedef struct wf_port {
  size_t size;
  const char* name;
  wf_role role; /* WF_ROLE_IN, WF_ROLE_OUT, or WF_ROLE_INOUT for a KV cache */
  wf_dtype dtype;
  const char* const* axes; /* the size of each, such as "batch" or "768" */
  size_t ndim;
} wf_port;

/* The port at `index`, or NULL past the last. It lives as long as the model. */
WF_API const wf_port* wf_model_port(const wf_model* model, size_t index);

typedef struct wf_binding {
  const char* name;
  const wf_tensor* tensor; /* dense, and aligned to 16 bytes */
} wf_binding;

/* The tensor to allocate for the output `name`, given the inputs. Reads no tensor's data. */
WF_API wf_status wf_model_output(const wf_model* model, const wf_binding* inputs, size_t count,
                                 const char* name, wf_output* output);

typedef struct wf_session_options {
  size_t size;
  void* stream; /* a CUstream, for all of the session's work; NULL is the default stream */
  /* For scratch memory and the KV cache, aligned to 16 bytes. Both NULL: warpfit allocates. */
  void* (*allocate)(void* context, size_t bytes);
  void (*free)(void* context, void* data); /* when the stream has finished with it */
  void* context;
} wf_session_options;

/* A session has scratch memory and graphs, and serves one call at a time. `options` may be NULL. */
WF_API wf_status wf_session_create(wf_model* model, const wf_session_options* options,
                                   wf_session** session);
WF_API void wf_session_destroy(wf_session* session);
/* Queues one run, given a tensor for every port. Sizes that launch the same kernels are a bucket.
 * From its second run on it replays as one graph, at any of its sizes and on any addresses. A
 * session keeps the graphs of 256 buckets. In WF_MODE_TUNE, a run waits for its new kernels to be
 * tuned. A graph of your own may hold runs, if their session lives as long as it does. */
WF_API wf_status wf_session_run(wf_session* session, const wf_binding* tensors, size_t count);

typedef struct wf_prompt {
  const int64_t* tokens; /* in host memory */
  size_t count;
} wf_prompt;

/* Of the rules for sampling, one that is 0 is off. Callbacks run on the calling thread. */
typedef struct wf_generate_options {
  size_t size;
  const wf_prompt* prompts; /* which may differ in length */
  size_t count;
  int64_t max_new_tokens;
  double temperature; /* 0: the likeliest token */
  int64_t top_k;
  double top_p;
  double min_p;
  double repetition_penalty;
  uint64_t seed;
  const int64_t* end_tokens; /* each ends its row. NULL: the model's own */
  size_t end_token_count;
  /* Gets each new token of a prompt's row, an end token too. Nonzero ends that row. */
  int (*on_token)(void* context, size_t row, int64_t token);
  /* Asked before each step, if not NULL. Nonzero ends the call, with WF_OK. */
  int (*is_cancelled)(void* context);
  void* context;
} wf_generate_options;

/* Continues the prompts with an exported decoder, and returns when every row has ended. */
WF_API wf_status wf_session_generate(wf_session* session, const wf_generate_options* options);

/* ---- Deployment: docs/deployment.md is the guide ---- */

/* The line of a workload that asks for this call's kernel. Reads no tensor's data or device. */
WF_API wf_status wf_template_workload_line(const wf_template* kernel, const wf_arg* args,
                                           size_t count, const char** text);

typedef struct wf_prewarm_options {
  size_t size;
  const char* workload; /* the file to read, or the folder of an exported model */
  const char* bundle;   /* the file to write */
  wf_device device;     /* to tune on. Zeroed: the default device */
  const char* archs;    /* such as "sm_80,sm_90": default configurations, with no device. Or NULL */
  wf_template* const* templates; /* your own, which hide built-ins of the same name */
  size_t template_count;
  /* Called on this thread, if not NULL. Any status but WF_OK ends the work, and is returned. */
  wf_status (*progress)(void* context, const char* stage, size_t done, size_t total);
  void* progress_context;
  const char* lengths; /* of an exported model, such as "batch=1-8 tokens=1-2048". May be NULL */
} wf_prewarm_options;

/* Compiles and tunes all that a workload asks for, and writes it as one bundle. Finished steps stay
 * in the runtime's cache, so a second call does only what is left. */
WF_API wf_status wf_prewarm(wf_runtime* runtime, const wf_prewarm_options* options);

/* Adds a traced program, as bytes that warpfit does not read, to those of a topic. A topic is named
 * as a verdict is. In WF_MODE_FROZEN nothing is added. */
WF_API wf_status wf_program_save(wf_runtime* runtime, const char* topic, const void* data,
                                 size_t bytes);
/* `data` is valid until the visitor returns. */
typedef void (*wf_program_visitor)(void* context, const void* data, size_t bytes);
/* Visits the topic's programs in the bundles and the cache folder, the latest first. */
WF_API wf_status wf_program_load(wf_runtime* runtime, const char* topic, wf_program_visitor visit,
                                 void* context);

/* One record of the cache. Text that it lacks is NULL. */
typedef struct wf_cache_record {
  size_t size;
  const char* key;
  int32_t is_winner;
  uint64_t bytes;
  const char* problem; /* why it cannot be used */
  const char* name;    /* a kernel's or a winner's is its template's */
  const char* target;  /* a kernel's architecture, or a winner's device */
  const char* call;    /* this and the next three are a winner's */
  const char* configuration;
  double seconds;
  double default_seconds;
  /* "kernel", "winner", "program", "source" or "verdict"; "artifact" for any of the last three that
   * cannot be read. A later release may add more. */
  const char* kind;
  const void* data; /* of those three */
  size_t data_bytes;
} wf_cache_record;

/* `record` is valid until the visitor returns. */
typedef void (*wf_cache_visitor)(void* context, const wf_cache_record* record);

/* Reads and checks every record of a bundle or cache folder. */
WF_API wf_status wf_cache_inspect(const char* path, wf_cache_visitor visit, void* context);
/* Writes bundles and cache folders as one bundle. Of records with one key, the first stays. */
WF_API wf_status wf_cache_merge(const char* const* sources, size_t count, const char* bundle);
/* Removes a folder's damaged records, and then the least recently used down to `max_bytes`. */
WF_API wf_status wf_cache_prune(const char* folder, uint64_t max_bytes);

#ifdef __cplusplus
}
#endif

#endif /* WARPFIT_WARPFIT_H_ */
