"""GRPO in one process: Tandem samples, and transformers trains.

The task is to add two digits and to answer with nothing but the sum. It needs
`pip install torch transformers`, and runs on a GPU if there is one:

    python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct --out trained
"""

import argparse
import random
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tandem import LLM, RequestOutput, SamplingParams

CLIP = 0.2  # of the ratio between the trainer's probability of a token and the sampler's


def reward(answer: str, total: int) -> float:
    """Half is for the form, so that a model which never gets it right still has a gradient."""
    answer = answer.strip()
    digits = fmean(character.isdigit() for character in answer or " ")
    return (digits + (answer == str(total))) / 2


def group_loss(model: torch.nn.Module, group: RequestOutput, rewards: list[float]) -> torch.Tensor:
    """For the answers to one prompt. Each one's advantage is its reward beside the others'."""

    def padded(rows: list[list[int]] | list[list[float]]) -> torch.Tensor:
        tensors = [torch.tensor(row, device=model.device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    tokens = padded([answer.token_ids for answer in group.outputs])  # [answers, length]
    sampled = padded([answer.token_logprobs for answer in group.outputs])
    mask = padded([[1.0] * len(answer.token_ids) for answer in group.outputs])
    prompts = padded([group.prompt_token_ids] * len(tokens))

    inputs = torch.cat([prompts, tokens[:, :-1]], dim=1)
    logits = model(inputs, logits_to_keep=tokens.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]

    scores = torch.tensor(rewards, device=model.device)[:, None]
    advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
    ratios = (logprobs - sampled).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains * mask).sum(1) / mask.sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description="Teaches a chat model to add, with GRPO.")
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=8, help="in each step")
    parser.add_argument("--answers", type=int, default=8, help="to each prompt")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--out", help="a folder for the trained model")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    rng = random.Random(0)

    # The trainer keeps its weights and moments on the GPU while Tandem samples.
    with LLM(args.model, deterministic=True, max_model_len=256, gpu_memory_utilization=0.3) as llm:
        for step in range(1, args.steps + 1):
            pairs = [(rng.randrange(10), rng.randrange(10)) for _ in range(args.prompts)]
            chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
            params = [
                SamplingParams(n=args.answers, max_tokens=6, seed=rng.getrandbits(32))
                for _ in pairs
            ]
            groups = llm.chat(chats, params, use_tqdm=False)
            rewards = [
                [reward(answer.text, a + b) for answer in group.outputs]
                for (a, b), group in zip(pairs, groups, strict=True)
            ]
            print(f"step {step}: reward {fmean(map(fmean, rewards)):.3f}", flush=True)

            llm.sleep(level=2)  # its memory is the trainer's, and its weights are about to be old
            for group, scores in zip(groups, rewards, strict=True):
                (group_loss(model, group, scores) / len(groups)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            llm.update_weights(model.state_dict())  # which wakes it

    if args.out:
        model.save_pretrained(args.out)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)


if __name__ == "__main__":
    main()
