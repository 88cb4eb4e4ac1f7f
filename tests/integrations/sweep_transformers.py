"""Compares every text architecture of transformers under `attnkit` with eager attention, on a tiny random model.

    python tests/integrations/sweep_transformers.py [model type ...]

It prints a line for each architecture, and fails if any differs. A case is left out if eager attention cannot run it.
"own code" agrees too, but has no layer that calls attnkit.
"""

import collections
import contextlib
import copy
import inspect
import sys
import warnings
from unittest import mock

import torch
import transformers
from transformers import masking_utils
from transformers.models.auto import modeling_auto

from attnkit.integrations.transformers import layer, register

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADS = {
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForSequenceClassification: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
DOCUMENTS, LENGTH, VOCABULARY, TOLERANCE, MOST_WEIGHTS = [5, 11, 8], 24, 128, 1e-3, 30e6
SMALL = {
    name: size
    for size, names in {
        1: "n_group topk_group n_shared_experts first_k_dense_replace mamba_n_groups n_groups",
        2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
        "num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts depth",
        4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
        "num_encoder_attention_heads num_decoder_attention_heads attention_heads num_key_value_heads num_kv_heads "
        "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num linear_num_key_heads "
        "linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads",
        7: "sliding_window attention_chunk_size window_size sliding_window_size",
        8: "local_attention qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads chunk_size "
        "mamba_chunk_size",
        16: "head_dim d_kv d_head v_head_dim qk_head_dim kv_channels kv_lora_rank q_lora_rank global_head_dim "
        "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_d_state ssm_state_size "
        "hidden_size_per_layer_input swa_head_dim",
        64: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size word_embed_proj_dim d_ff dff "
        "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim d_inner lru_width "
        "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
        "shared_intermediate_size pooler_hidden_size cross_attention_hidden_size dense_intermediate_size",
        VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size "
        "entity_vocab_size mamba_d_ssm",
    }.items()
    for name in names.split()
}
# What the sizes above do not settle.
GEMMA4 = {"num_kv_shared_layers": 0, "per_layer_config": None, "global_head_dim": 32}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 96},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 16},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (16, 48), "is_decoder": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# Sizes that a default config may leave as None, though the model needs them.
NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts vocab_size".split()


def shrunk(config):
    """The arguments of a tiny config of the same class."""
    values, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    changes = {name: SMALL[name] for name, value in values.items() if name in SMALL and type(value) is int}
    changes |= {name: SMALL[name] for name in NEEDED if values.get(name, 0) is None}
    kinds = values.get("layer_types") or values.get("layers_block_type") or [None]
    kept = sorted({kinds.index(kind) for kind in kinds} | {0, 1})  # a layer of each kind
    for name, value in values.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": inner.model_type} | shrunk(inner)
        elif isinstance(value, list) and len(value) == layers and layers > max(kept):
            changes[name] = [SMALL.get(name, value[at]) for at in kept]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value > 3:
            changes[name] = 1 if name.startswith("pad") else 3
    if "num_hidden_layers" in changes:
        changes["num_hidden_layers"] = len(kept)
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    elif "kv_lora_rank" not in changes and "num_key_value_heads" in changes:
        changes["num_key_value_heads"] = 2
    return changes | SPECIAL.get(config.model_type, {})


def eager_model(kind, auto):
    config = transformers.AutoConfig.for_model(kind, **shrunk(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        weights = auto.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"the tiny config still has {weights} weights")
    model = auto.from_config(copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager")
    for weight in model.parameters():
        if weight.dim() > 1:  # large enough that a key too many or too few shows
            weight.normal_(std=0.15)
    return model.float().to(DEVICE).eval(), config


def run(model, tokens, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :9]
    if model.config.model_type == "moshi":
        inputs.setdefault("attention_mask", torch.ones_like(tokens))  # without one, its eager form is not causal
    return model(input_ids=tokens, **inputs)


def states(model, tokens, **inputs):
    """A vector for each token, or for each of the decoder's."""
    classifies = "Classification" in type(model).__name__
    return run(model.base_model, tokens, **inputs)[0] if classifies else run(model, tokens, **inputs).logits


def plain(model, tokens):
    tokens = tokens.clone()
    tokens[0, -3:] = getattr(model.config, "pad_token_id", None) or 0  # some models number their tokens by these
    return states(model, tokens)


def padded(model, tokens):
    kept = torch.ones_like(tokens)
    kept[0, -6:] = kept[1, :5] = 0
    result = states(model, tokens, attention_mask=kept)
    return result if model.config.is_encoder_decoder else result[kept.bool()]


def generated(model, tokens):
    kept = torch.ones_like(tokens)
    kept[1, :5] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(input_ids=tokens, attention_mask=kept, num_beams=1, **options).logits)


def weights(model, tokens):
    result = run(model, tokens, output_attentions=True)
    layers = [x for name in result if name.endswith("attentions") for x in result[name]]
    if model.config.model_type in ("granite_swa", "granitemoe_swa"):  # eager reports them before the sinks' share
        layers = [x / x.sum(-1, keepdim=True) for x in layers]
    return torch.cat([x.flatten() for x in layers])


def packed(**inputs):
    def case(model, tokens):
        if model.config.is_encoder_decoder or "position_ids" not in inspect.signature(model.forward).parameters:
            raise TypeError("the model takes no position_ids")
        positions = torch.cat([torch.arange(length) for length in DOCUMENTS]).to(DEVICE)[None]
        if model.config._attn_implementation != "eager":
            return states(model, tokens[:1], position_ids=positions, **inputs)
        parts = zip(tokens[:1].split(DOCUMENTS, 1), positions.split(DOCUMENTS, 1), strict=True)
        apart = torch.cat([states(model, part, position_ids=places) for part, places in parts], 1)
        # Convolutions and recurrent layers run across documents. Then the measure is eager with a mask between them.
        make_mask = mock.Mock(wraps=mask_between_documents)
        with mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=make_mask):
            masked = states(model, tokens[:1], position_ids=positions, **inputs)
        return {"": apart, " (other layers mix)" if make_mask.called else " (its own mask mixes)": masked}

    return case


def mask_between_documents(mask_function, **arguments):
    if arguments["q_length"] != LENGTH:
        return masking_utils.eager_mask(mask_function=mask_function, **arguments)
    document = torch.arange(len(DOCUMENTS)).repeat_interleave(torch.tensor(DOCUMENTS)).to(DEVICE)[None]
    rule = masking_utils.and_masks(mask_function, masking_utils.packed_sequence_mask_function(document))
    return masking_utils.eager_mask(mask_function=rule, **arguments | {"allow_is_bidirectional_skip": False})


CASES = {
    "plain": plain,
    "padded": padded,
    "packed": packed(),
    "packed without a cache": packed(use_cache=False),
    "packed with a mask": packed(attention_mask=torch.ones(1, LENGTH, dtype=torch.long, device=DEVICE)),
    "generated": generated,
    "weights": weights,
}


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def seeded(case, model, tokens):
    torch.manual_seed(1)  # a few models draw numbers even in evaluation
    return case(model, tokens)


@torch.no_grad()
def compare(kind, auto):
    """The verdict, and its details."""
    torch.manual_seed(0)
    tokens = torch.randint(5, 100, (2, LENGTH), device=DEVICE)
    try:
        eager, config = eager_model(kind, auto)
        plain(eager, tokens)
    except Exception as error:
        return "not built", brief(error)
    agreed, faults = [], []
    try:
        ours = auto.from_config(config, attn_implementation="attnkit", experts_implementation="eager")
        ours.float().to(DEVICE).eval().load_state_dict(eager.state_dict())
        for name, case in CASES.items():
            expected = None
            with contextlib.suppress(Exception):
                expected = seeded(case, eager, tokens)
            if expected is None:
                continue
            result = seeded(case, ours, tokens)
            errors = {
                note: ((result - x).norm() / x.norm()).item() if result.shape == x.shape else torch.inf
                for note, x in (expected if isinstance(expected, dict) else {"": expected}).items()
            }
            if notes := [note for note, error in errors.items() if error < TOLERANCE]:
                agreed.append(name + notes[0])
            else:
                faults.append(f"{name} by {min(errors.values()):.1e}")
    except Exception as error:
        refused = isinstance(error, ValueError) and "attnkit does not offer" in str(error)
        return "refused" if refused and not faults else "DIFFERS", ", ".join([*faults, brief(error)])
    if faults:
        return "DIFFERS", ", ".join(faults)
    with mock.patch.object(layer, "attention", wraps=layer.attention) as attention:
        plain(ours, tokens)
    return "agrees" if attention.called else "own code", ", ".join(agreed)


def main(kinds):
    register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    heads = {kind: auto for auto, names in reversed(HEADS.items()) for kind in names}
    if unknown := set(kinds) - set(heads):
        sys.exit(f"not text architectures of transformers {transformers.__version__}: {', '.join(sorted(unknown))}")
    verdicts = collections.Counter()
    for kind in kinds or sorted(heads):
        verdict, details = compare(kind, heads[kind])
        verdicts[verdict] += 1
        print(f"{kind:<28}{verdict:<11}{details}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    sys.exit("DIFFERS" in verdicts)


if __name__ == "__main__":
    main(sys.argv[1:])
