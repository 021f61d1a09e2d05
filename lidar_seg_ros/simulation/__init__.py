"""Procedural street scenes and a LiDAR ray caster. Labels are `ClassId` values; lengths are in meters."""
