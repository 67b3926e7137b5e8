from support.process import python


def test_the_import_is_light_and_a_numpy_state_needs_no_framework(path):
    code = """
        import sys, tensorkeep as tk
        assert not {"numpy", "msgspec"} & {*sys.modules}
        assert all(getattr(tk, name) for name in tk.__all__) and not hasattr(tk, "other")
        tk.save({"a": 1}, sys.argv[1])
        assert tk.restore({"a": 0}, sys.argv[1]) == {"a": 1}
        assert not {"torch", "jax", "rich", "ml_dtypes", "obstore", "zstandard"} & {*sys.modules}
    """
    python(code, path)


def test_the_first_use_may_be_in_an_exit_handler(path):
    code = """
        import atexit, sys, tensorkeep as tk
        atexit.register(lambda: (tk.save_async([1], sys.argv[1]), print(tk.load(sys.argv[1]))))
    """
    assert python(code, path) == "[1]\n"
