def test_the_demo_reuses_a_document_from_every_tier(helixkv, tiny_models, tmp_path):
    (tmp_path / "document.txt").write_text("".join(f"Line {n} of the document.\n" for n in range(20)))
    command = ("demo", f"--model={tiny_models['qwen3']}", "--document=document.txt")
    report = helixkv.json(*command, env={"HELIXKV_DISK": "0"})  # which must not reach the demo's server
    blocks = report["prompt_tokens"] // 16
    reused = min(16 * blocks, report["prompt_tokens"] - 1)
    assert [(run["tier"], run["kvp"], run["cached_tokens"]) for run in report["runs"]] == [
        ("none", 1, 0),
        ("device", 1, reused),
        ("dram", 1, reused),
        ("disk", 1, reused),
        ("disk", 2, reused),
    ]
    assert report["fetch"]["matched_tokens"] == 16 * blocks > 0
    assert "after kill -9" in helixkv.run(*command, errors="replace").stdout
    assert not any((tmp_path / "cache/helixkv/demo").iterdir())


def test_a_document_too_short_to_cache_is_refused(helixkv, tiny_models, tmp_path):
    (tmp_path / "document.txt").write_text("Hello.")
    assert "longer document" in helixkv.error("demo", f"--model={tiny_models['qwen3']}", "--document=document.txt")
