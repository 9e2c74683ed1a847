# The questions are model-written. They compare two back ends, and say little about a model.
task: easy_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl  # relative to the working directory, so run lm-eval in this folder
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
