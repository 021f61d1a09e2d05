import numpy as np
import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.sensor.layouts import identify_sensors, load_builtin_layouts, load_layout


@pytest.mark.parametrize(
    ("name", "beam_count"),
    [("VLP-16", 16), ("vlp16", 16), ("HDL-64E", 64), ("Pandar64", 64), ("Hesai XT32", 32), ("os1-128", 128)],
)
def test_load_layout_accepts_name_aliases(name, beam_count):
    assert len(load_layout(name).elevations) == beam_count


def test_load_layout_resolves_every_full_name():
    assert all(load_layout(name) is layout for name, layout in load_builtin_layouts().items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.json", "[3, -15, 1.5]"),
        ("table.yaml", "# top first\r\n- 3\r\n- 1.5\r\n- -15\r\n"),
        ("table.txt", "# degrees\r\n3 \r\n+1.5\r\n-15\r\n\r\n"),
        ("table.csv", "3, 1.5, -15"),
    ],
)
def test_load_layout_reads_plain_list(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_layout(str(tmp_path / name)).elevations.tolist() == [-15, 1.5, 3]


@pytest.mark.parametrize("name", ["table.csv", "table.yaml"])
@pytest.mark.parametrize("text", ["-15,5\n1,5\n3,5\n", "0 -15\n1 3\n", "beams: [1, 2]", "up\ndown", "[1, 5"])
def test_load_layout_rejects_ambiguous_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name):
        load_layout(tmp_path / name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("VLP-17", "VLP-16"), ([5.0], "2 to"), ([0, 95], "90"), ([0, float("nan")], "90"), ([-0.26, 0, 0.26], "radians")],
)
def test_load_layout_reports_cause_of_invalid_spec(spec, message):
    with pytest.raises(InputError, match=message):
        load_layout(spec)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ouster.json", '{\n\t"beam_altitude_angles": [3, 1.5, -15], "lidar_mode": "1024x10"}'),
        ("ouster.json", '{"beam_intrinsics": {"beam_altitude_angles": [3, 1.5, -15]}, "sensor_info": {}}'),
        (
            "velodyne.yaml",
            "lasers:\n- {laser_id: 0, vert_correction: -0.2618}\n- {vert_correction: 0.02618}\n"
            "- vert_correction: 0.05236\nnum_lasers: 3",
        ),
        ("hesai.csv", "Laser id,Elevation,Azimuth\r\n1,3,-1.04\r\n2,1.5,-1.04\r\n3,-15,0\r\n,,\r\n"),
        ("hesai.csv", f"EEFF,1,1\nChannel,Elevation,Azimuth\n1,3,0\n2,1.5,0\n3,-15,0\n{'a1' * 32}\n"),
        ("excel.CSV", '"Channel";"Elevation (°)";"Azimuth"\r\n1;3;0\r\n2;1,5;-1,04\r\n3;-15;0\r\n'),
    ],
)
def test_load_layout_reads_vendor_calibration(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_layout(tmp_path / name).elevations.tolist() == pytest.approx([-15, 1.5, 3], abs=1e-3)


def test_load_layout_rejects_empty_cell(tmp_path):
    (tmp_path / "a.csv").write_text("Channel,Elevation\n1,3\n2,\n3,-15\n")
    with pytest.raises(InputError, match="Elevation"):
        load_layout(tmp_path / "a.csv")


def test_identify_sensors_recognizes_every_builtin_layout():
    for name, layout in load_builtin_layouts().items():
        assert name.partition(" (")[0] in identify_sensors(layout.elevations[1:] + 0.01)


def test_identify_sensors_returns_nothing_for_unknown_layout():
    assert identify_sensors(load_layout("VLP-16").elevations * 1.3) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "Elevation\n14,882\n-0,5\n-8,86\n",
        "Elevation (°, up)\n14,882°\n-0,5°\n-8,86°\n",
        'Channel,Elevation,Azimuth\n1,"14,882","-1,042"\n2,"-0,5","1,0"\n3,"-8,86","2,5"\n',
        "Channel\tElevation\tAzimuth\n1\t14,882\t-1,042\n2\t-0,5\t1,0\n3\t-8,86\t2,5\n",
        "Elevation table\n2026-01-09\n\n;#;Elevation\n;1;14,882\n;2;-0,5\n;3;-8,86\n",
        "#,Elevation\n1,14.882\n# the horizon\n2,-0.5 # measured\n3,-8.86\n",
        "14,882; -0,5; -8,86",
    ],
)
def test_load_layout_reads_spreadsheet_table(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_text(text, encoding)
    assert load_layout(tmp_path / "a.csv").elevations.tolist() == [-8.86, -0.5, 14.882]


def test_load_layout_rejects_unquoted_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text("Channel,Elevation\n1,14,882\n2,-0,5\n")
    with pytest.raises(InputError, match=r"line 2.*decimal commas"):
        load_layout(tmp_path / "a.csv")


@pytest.mark.parametrize("laser_height", [0.1, 0.2])
def test_identify_sensors_allows_for_offset_lasers(laser_height):
    elevations = load_layout("HDL-64E").elevations
    ranges = np.minimum(1.9 / np.sin(np.radians(abs(elevations))), 30)
    assert identify_sensors(elevations + np.degrees(laser_height / ranges))[0] == "HDL-64E"


def test_identify_sensors_does_not_take_uniform_beams_for_hdl64e():
    assert identify_sensors(np.linspace(-24.8, 2, 64)) == []
