"""What transformers does with some folders, apart from their logits. Prints JSON."""

import json
import sys

import transformers

MESSAGES = [{"role": "user", "content": "Rivers run"}]


def behaviour(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in texts]
    found = {
        "ids": ids,
        "texts": tokenizer.batch_decode(ids),
        "size": len(tokenizer),
        "roles": tokenizer.special_tokens_map,
        "special": sorted(tokenizer.all_special_tokens),
        "padding": [tokenizer.padding_side, tokenizer.model_max_length],
        "templates": tokenizer.chat_template,
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(MESSAGES, tokenize=False),
        "config": {k: v for k, v in config.to_dict().items() if "token_id" in k or "task" in k},
    }
    if config.model_type != "bert":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        found["generation"] = model.generation_config.to_dict()
    return found


texts, *folders = sys.argv[1:]
print(json.dumps({folder: behaviour(folder, json.loads(texts)) for folder in folders}))
