"""Compares Tandem's tokens and logprobs with a reference model's."""

import numpy as np
import torch

# The largest difference in a logprob. A GPU keeps activations and the cache in bfloat16.
TOLERANCE = {"cpu": 2e-4, "cuda": 0.1}


def assert_agrees(reference, results, tolerance, share=1):
    """At least `share` of the tokens must be the reference's best or tied, and have its logprob."""
    errors, shortfalls = measure_differences(reference, results)
    print(f"logprob difference: largest {max(errors):.2g}, mean {np.mean(errors):.2g}")
    assert np.quantile(np.maximum(errors, shortfalls), share) <= tolerance


def measure_differences(reference, results):
    """For each token: how far its logprob is from the reference's, and that from the best."""
    errors, shortfalls = [], []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + output.token_ids])).logits[0]
        logprobs = logits[len(prompt) - 1 : -1].double().log_softmax(-1).numpy()
        chosen = logprobs[np.arange(len(logprobs)), output.token_ids]
        shortfalls += list(logprobs.max(-1) - chosen)
        errors += list(np.abs(chosen - output.token_logprobs))
    return errors, shortfalls
