"""What a trainer's forward pass gives for a reply, as the reference for an engine."""

import copy

import torch


def logits_of(model, prompt, reply):
    """`(len(reply), vocabulary)`: the logits that each id of the reply was drawn from."""
    return model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits[0, :-1]


def logprobs_at(logits, ids):
    return logits.log_softmax(-1)[range(len(ids)), ids].tolist()


def reply_logprobs(model, prompt, reply):
    return logprobs_at(logits_of(model, prompt, reply), reply)


def with_other_weights(model):
    """A copy of a model that needs no gradients, with weights that differ beyond any tolerance."""
    other, random = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in other.parameters():
        weight += 0.2 * torch.randn(weight.shape, generator=random)
    return other
