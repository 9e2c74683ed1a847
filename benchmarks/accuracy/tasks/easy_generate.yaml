# The questions are model-written. They compare two back ends, and say little about a model.
task: easy_generate
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl  # relative to the working directory, so run lm-eval in this folder
test_split: test
output_type: generate_until
description: "Question: What is the capital of Italy?\nAnswer: Rome\n\nQuestion: What color is grass?\nAnswer: green\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs:
  until: ["\n"]
  do_sample: false
  max_gen_toks: 16
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
    regexes_to_ignore: ['^\s+', '[.\s]+$']
metadata:
  version: 1
