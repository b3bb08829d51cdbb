from headway.events import Recorder
from headway.supervisor.files import Files
from headway.supervisor.journal import MOST_WARNINGS, Journal


def test_warnings_beyond_the_first_few_are_said_to_be_in_the_events(tmp_path):
    told = []
    with Recorder(tmp_path / "events", role="supervisor") as events:
        journal = Journal(Files(tmp_path), events, told.append, "local")
        journal.tell_once("other", "No warning.")
        for host in 2 * list(range(MOST_WARNINGS + 5)):
            journal.warn(f"host-{host}", "memory", "memory is short")
        journal.close()
    assert told[1:] == [
        *(f"Warning: on host-{host}, memory is short." for host in range(MOST_WARNINGS)),
        f"Further warnings are only in {tmp_path / 'events'}.",
    ]
    (log,) = (tmp_path / "events").iterdir()
    assert log.read_text().count('"event": "warning"') == MOST_WARNINGS + 5
