"""Small random LLMs, made by Transformers, with tokenizers of the published kinds."""

import tokenizers

from tests.convert.public_models import ENGLISH, GERMAN, torch, transformers

_SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "vocab_size": 400}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_SIZES |= {"bos_token_id": 1, "eos_token_id": [0, 2]}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 12, "head_dim": 8}

CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    "{% if enable_thinking is not false %}<think>{% endif %}"
)
REQUEST = "Translate this English text into German:\n"
INSTRUCT = "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"


def _tokenizer(folder, template, bytes_first):
    """Byte-level BPE as in Qwen3 and Llama 3, or that of Llama 2 and Mistral."""
    tokenizer, pre = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    if bytes_first:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = tokenizers.decoders.ByteLevel(), pre.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = list(map(chr, range(10, 127)))
    special = ["<|endoftext|>", "<|start|>", "<|end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, max_token_length=4
    )
    tokenizer.train_from_iterator([*ENGLISH, *GERMAN], trainer)
    if not (bytes_first and template):
        start = tokenizers.processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
        tokenizer.post_processor = start
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=template,
    ).save_pretrained(folder)


# A name: the config, the chat template, and whether the tokenizer is byte-level.
LLMS = {
    "llama": (transformers.LlamaConfig(**_SIZES, rope_parameters=_LLAMA_3), None, True),
    "mistral": (transformers.MistralConfig(**_SIZES, head_dim=10), INSTRUCT, False),
    "tower": (transformers.LlamaConfig(**_SIZES), CHAT, False),
    "mixtral": (transformers.MixtralConfig(**_SIZES, num_local_experts=4), INSTRUCT, False),
    "qwen3": (transformers.Qwen3Config(**_SIZES, head_dim=8, tie_word_embeddings=True), CHAT, True),
    "qwen3_moe": (
        transformers.Qwen3MoeConfig(
            **_SIZES, **_EXPERTS, num_experts_per_tok=3, norm_topk_prob=True
        ),
        CHAT,
        True,
    ),
    "qwen3_moe_mixed": (
        transformers.Qwen3MoeConfig(
            **_SIZES, **_EXPERTS, num_experts_per_tok=2, decoder_sparse_step=2
        ),
        CHAT,
        True,
    ),
}


def make(name, folder, dtype=torch.float32):
    config, *tokenizer = LLMS[name]
    folder.mkdir(parents=True)
    _tokenizer(folder, *tokenizer)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.normal_(float("norm.weight" in key), 0.3)
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return transformers.AutoTokenizer.from_pretrained(folder), model


def prompt_ids(tokenizer, text):
    """As Transformers' users would ask for German."""
    if not tokenizer.chat_template:
        return tokenizer.encode(f"English: {text}\nGerman:")
    chat = [{"role": "user", "content": REQUEST + text}]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    return tokenizer.apply_chat_template(chat, **options)["input_ids"]


def greedy(tokenizer, model, ids, length):
    [output] = model.generate(
        torch.tensor([ids]), max_new_tokens=length, num_beams=1, forced_eos_token_id=None
    )
    return tokenizer.decode(output[len(ids) :], skip_special_tokens=True)
