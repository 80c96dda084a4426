from exjax.diagnostics.comparison import Difference, Report


def test_a_report_draws_itself():
    report = Report(tuple(Difference(f"node_{error}", "aten.add.Tensor", "", error, 1e-4) for error in (1e-7, 1e-2)))
    assert report.plot().axes[0].get_title() == "first difference: node_0.01"
    assert report._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
