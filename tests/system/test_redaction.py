import pytest

from jaxpt.errors import UserError
from jaxpt.system.console import for_sharing, gist, log, without_secrets
from jaxpt.system.files import locate


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("http://me:SECRET@host:80/a.txt", "http://REDACTED@host:80/a.txt"),
        ("HTTPS://SECRET@host/a@b.txt", "HTTPS://REDACTED@host/a@b.txt"),
        ("ftp://me@lab.org:SE@CR'ET@host/a.txt", "ftp://REDACTED@host/a.txt"),
        ("sftp://me:1234@host/a.txt", "sftp://REDACTED@host/a.txt"),
        ("s3://KEY:SEC/RET@bucket/a.txt", "s3://REDACTED@bucket/a.txt"),
        ("https://host/a.txt?X-Amz-Date=1&X-Amz-Signature=SECRET", "https://host/a.txt?REDACTED"),
        ("https://host/my book.txt?download=true&sig=SECRET", "https://host/my book.txt?REDACTED"),
        ("https://host/a.txt?SECRET", "https://host/a.txt?REDACTED"),
        (
            "zip://a.txt::https://me:SECRET@host/a?k=v",
            "zip://a.txt::https://REDACTED@host/a?REDACTED",
        ),
    ],
)
def test_a_urls_secret_is_replaced_and_what_is_left_is_not_taken_for_the_url(given, shown):
    assert without_secrets({"sources": [{"path": given}]}) == {"sources": [{"path": shown}]}
    assert without_secrets(f"403, url='{given}': denied") == f"403, url='{shown}': denied"
    assert without_secrets(shown) == shown
    with pytest.raises(UserError, match="Give the whole URL"):
        locate(shown)


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/lab/books@v2/train/*.parquet",
        "hf://gpt2@main/tokenizer.json",
        "abfs://container@account.dfs.core.windows.net/text",
        "gs://bucket/part-??.txt",
        "http://[::1]:8000/a@b.txt",
        "http://host:8000/a@b.txt",
        "https://host/a.parquet?download=true",
        "Is https://host/a.txt there? Write to me@lab.org.",
    ],
)
def test_what_holds_no_secret_is_left_alone(text):
    assert without_secrets(text) == for_sharing(text) == text


def test_prompts_stay_as_written_but_a_source_of_that_name_does_not():
    prompts = ["/* A comment", "https://example.org/?q=1"]

    shared = for_sharing({"eval": {"prompts": prompts}, "prompts": {"path": "/home/me/text"}})

    assert shared == {"eval": {"prompts": prompts}, "prompts": {"path": ".../text"}}


def test_a_local_path_is_cut_to_the_end_that_tells_it_from_the_others():
    names = {
        "/home/me/latin/a.txt": ".../latin/a.txt",
        "/home/me/greek/a.txt": ".../greek/a.txt",
        "/home/me/my books": ".../my books",
        "/home/me/my books/": ".../my books",
        "~me/b.txt": ".../b.txt",
        "../../me/c.txt": ".../c.txt",
        "file:///home/me/d.txt": ".../d.txt",
        "latin/a.txt": "latin/a.txt",
        "gs://bucket/a.txt": "gs://bucket/a.txt",
        "https://me:SECRET@host/a.txt": "https://REDACTED@host/a.txt",
    }

    assert for_sharing(list(names)) == list(names.values())


def test_no_handler_of_the_log_sees_a_secret_even_in_a_message_that_was_cut(messages):
    log.warning("%s: 100%% gone.", "https://me:SECRET@host/a%20b.txt")
    log.warning("%s", gist(f"503 from https://host/a.txt?scope={'x' * 300}&sig=SECRET"))

    assert messages.messages == [
        "https://REDACTED@host/a%20b.txt: 100% gone.",
        "503 from https://host/a.txt?REDACTED",
    ]
