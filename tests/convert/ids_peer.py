"""The ids that AutoTokenizer gives some texts, for each of some folders. Prints JSON."""

import json
import sys

import transformers


def answer(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {"ids": [tokenizer(text).input_ids for text in texts], "size": len(tokenizer)}


texts, *folders = sys.argv[1:]
print(json.dumps({folder: answer(folder, json.loads(texts)) for folder in folders}))
