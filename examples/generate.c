/* Greedy generation from an exported decoder, in C.
 *
 *     example_generate FOLDER COUNT ID...
 *
 * It prints the ids of up to COUNT tokens that follow the given ones.
 */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <warpfit/warpfit.h>

enum { kMaxPrompt = 4096 };

static int print_token(void* context, size_t row, int64_t token) {
  (void)row;
  return fprintf(context, "%" PRId64 "\n", token) < 0;
}

/* The library refuses the -1 that this gives for any other text. */
static int64_t number(const char* text) {
  char* end = NULL;
  const int64_t value = strtoll(text, &end, 10);
  return end != text && *end == '\0' ? value : -1;
}

int main(int argc, char** argv) {
  if (argc < 4 || argc - 3 > kMaxPrompt) {
    fprintf(stderr, "usage: %s FOLDER COUNT ID..., with at most %d ids\n", argv[0], kMaxPrompt);
    return 2;
  }
  int64_t ids[kMaxPrompt];
  for (int i = 3; i < argc; ++i) ids[i - 3] = number(argv[i]);
  const wf_prompt prompt = {ids, argc - 3};
  const wf_generate_options options = {.size = sizeof(options),
                                       .prompts = &prompt,
                                       .count = 1,
                                       .max_new_tokens = number(argv[2]),
                                       .on_token = print_token,
                                       .context = stdout};
  const wf_device default_device = {0, 0};

  wf_runtime* runtime = NULL;
  wf_model* model = NULL;
  wf_session* session = NULL;
  const int has_failed = wf_runtime_create(NULL, &runtime) != WF_OK ||
                         wf_model_open(runtime, argv[1], default_device, &model) != WF_OK ||
                         wf_session_create(model, NULL, &session) != WF_OK ||
                         wf_session_generate(session, &options) != WF_OK;
  if (has_failed) fprintf(stderr, "%s\n", wf_last_error());
  wf_session_destroy(session);
  wf_model_destroy(model);
  wf_runtime_destroy(runtime);
  return has_failed;
}
