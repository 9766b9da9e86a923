import collections


def pytest_terminal_summary(terminalreporter, config):
    """Says after a long run how many different programs passed, and how many had each rewrite."""
    if not config.getoption("programs"):
        return
    reports = terminalreporter.getreports("passed")
    programs = dict(pair for report in reports for pair in report.user_properties)
    terminalreporter.section(f"{len(programs)} programs passed")
    counts = collections.Counter(name for rewrites in programs.values() for name in rewrites)
    for name, count in counts.most_common():
        terminalreporter.write_line(f"{count:6} {name}")
