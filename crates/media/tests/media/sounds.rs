use std::f64::consts::TAU;
use std::sync::Arc;

use tokmill_media::{MAX_SOUND_BYTES, MEL_HOP, Mel, Sound, SoundFile, Spectrogram, wav_header};

use crate::{file, flipped, refused};

const FILES: [&str; 7] = ["extensible.wav", "mulaw.wav", "tone.flac", "alac.m4a", "tone.ogg", "tagged.mp3", "aac.m4a"];
const OPUS_FILES: [&str; 4] = ["opus.ogg", "opus.webm", "opus.mp4", "live.webm"];

/// A second of it. With 440 Hz, this is the mean of the files' two channels.
fn tone(hertz: f64, rate: u32) -> Sound {
    let samples = (0..rate).map(|at| 0.4 * (TAU * hertz * f64::from(at) / f64::from(rate)).sin() as f32);
    Sound { rate, samples: samples.collect() }
}

/// Away from the ends, where a tone's abrupt edges ring.
fn distance(samples: &[f32], expected: &Sound) -> f32 {
    let len = samples.len().min(expected.samples.len());
    (len / 4..len * 3 / 4).map(|at| (samples[at] - expected.samples[at]).abs()).fold(0.0, f32::max)
}

fn wav(sound: &Sound) -> Vec<u8> {
    [wav_header(sound.rate, Some(sound.samples.len())), sound.pcm16()].concat()
}

#[test]
fn every_format_is_mixed_and_resampled_with_no_delay() {
    // A delay of one sample would be an error of 0.07.
    for (name, loss) in FILES.into_iter().zip([1e-3, 0.02, 1e-4, 1e-4, 0.03, 0.03]) {
        let sound = Sound::decode(file(name), 16_000).unwrap();
        assert_eq!(sound.seconds(), 0.2, "{name}");
        let distance = distance(&sound.samples, &tone(440.0, 16_000));
        assert!(distance < loss, "{name}: {distance}");
    }
}

#[test]
fn opus_is_read_from_every_container_with_no_delay() {
    for name in OPUS_FILES {
        let sound = Sound::decode(file(name), 16_000).unwrap();
        // Only Ogg says how much of the last packet is padding.
        assert!((0.2..0.22).contains(&sound.seconds()), "{name}: {}", sound.seconds());
        let distance = distance(&sound.samples, &tone(440.0, 16_000));
        assert!(distance < 0.03, "{name}: {distance}");
    }
}

#[test]
fn a_webm_recording_whose_clusters_have_no_length_is_read_to_its_end() {
    // ffmpeg gives each cluster's length, in two bytes here. Chrome writes "unknown".
    let mut bytes = file("live.webm");
    let clusters: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x1f\x43\xb6\x75")).collect();
    assert!(clusters.len() > 1);
    for at in clusters {
        bytes[at + 4..at + 6].copy_from_slice(b"\x7f\xff");
    }
    assert_eq!(Sound::decode(bytes, 16_000).unwrap(), Sound::decode(file("live.webm"), 16_000).unwrap());
}

#[test]
fn a_pause_that_webm_leaves_out_keeps_its_time() {
    let opened = SoundFile::open(file("paused.webm")).unwrap();
    for seconds in [opened.seconds, opened.decode(8000).unwrap().seconds()] {
        assert!((2.2..2.25).contains(&seconds), "{seconds}");
    }
}

#[test]
fn a_webm_file_that_is_shorter_than_it_says_is_refused() {
    let whole = file("long.webm");
    assert!((3.0..3.1).contains(&Sound::decode(whole.clone(), 8000).unwrap().seconds()));
    refused(Sound::decode(whole[..whole.len() / 2].into(), 8000), "cut short");
}

#[test]
fn aac_follows_its_encoders_lead_in() {
    let sound = Sound::decode(file("aac.m4a"), 22_050).unwrap();
    assert!(distance(&sound.samples[1024..], &tone(440.0, 22_050)) < 0.03);
}

#[test]
fn mp3_is_read_past_the_length_that_its_start_suggests() {
    let seconds = |bytes| Sound::decode(bytes, 22_050).unwrap().seconds();
    assert!((2.0..2.1).contains(&seconds(file("headless.mp3"))));
    assert!((0.4..0.5).contains(&seconds(file("tagged.mp3").repeat(2))));
}

#[test]
fn resampling_keeps_the_time_and_level_of_a_tone() {
    for (from, to) in
        [(8000, 16_000), (22_050, 24_000), (44_100, 16_000), (11_025, 16_000), (384_000, 16_000), (8005, 8000)]
    {
        let (sound, expected) = (tone(3000.0, from).resampled(to).unwrap(), tone(3000.0, to));
        assert_eq!(sound.samples.len(), expected.samples.len());
        assert!(distance(&sound.samples, &expected) < 1e-4, "{from} to {to}");
    }
    assert!(Sound { rate: 8000, samples: vec![] }.resampled(16_000).unwrap().samples.is_empty());
}

#[test]
fn resampling_drops_what_the_new_rate_cannot_hold() {
    assert!(distance(&tone(9000.0, 48_000).resampled(16_000).unwrap().samples, &tone(0.0, 16_000)) < 1e-4);
}

#[test]
fn pcm_is_rounded_and_clipped() {
    let sound = Sound { rate: 8000, samples: vec![0.5, -0.00002, 2.0, -2.0] };
    assert_eq!(sound.pcm16(), [16_384, -1, i16::MAX, i16::MIN].map(i16::to_le_bytes).concat());
}

#[test]
fn a_wav_stream_of_unknown_length_is_read_to_its_end() {
    let sound = tone(440.0, 8000);
    let whole = Sound::decode(wav(&sound), 8000).unwrap();
    assert_eq!(whole.pcm16(), sound.pcm16());
    for samples in [None, Some(0), Some(0x3fff_f800)] {
        assert_eq!(Sound::decode([wav_header(8000, samples), sound.pcm16()].concat(), 8000).unwrap(), whole);
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    refused(Sound::decode(b"#!AMR\n".into(), 16_000), "AMR");
    refused(Sound::decode(file("turned.png"), 16_000), "unknown");
    refused(Sound::decode(vec![], 16_000), "empty");
    refused(Sound::decode(wav_header(8000, None), 16_000), "no samples");
}

#[test]
fn limits_are_checked_from_the_header() {
    refused(Sound::decode(wav_header(8000, Some(8000 * 3601)), 16_000), "3601 seconds");
    refused(Sound::decode(wav(&tone(1.0, 500)), 16_000), "500 Hz");
    refused(Sound::decode(vec![0; MAX_SOUND_BYTES + 1], 16_000), "bytes, the limit");
    refused(tone(440.0, 8000).resampled(0), "0 Hz");
}

#[test]
fn a_length_that_no_header_gives_is_still_limited() {
    refused(Sound::decode(file("headless.mp3").repeat(1800), 16_000), "seconds or more, the limit");
}

#[test]
fn floats_must_be_numbers() {
    let float = |sample: f32| {
        let mut bytes = [wav_header(8000, None), sample.to_le_bytes().into()].concat();
        (bytes[20], bytes[32], bytes[34]) = (3, 4, 32);
        Sound::decode(bytes, 8000)
    };
    assert_eq!(float(0.25).unwrap().samples, [0.25]);
    refused(float(f32::NAN), "NaN");
}

#[test]
fn a_file_that_is_shorter_than_it_says_is_refused() {
    for name in ["extensible.wav", "tone.flac", "alac.m4a", "tone.ogg", "aac.m4a"] {
        let bytes = file(name);
        for tenths in 1..10 {
            assert!(Sound::decode(bytes[..bytes.len() * tenths / 10].into(), 16_000).is_err(), "{name} at {tenths}");
        }
    }
}

#[test]
fn a_hole_in_a_file_that_can_tell_is_refused() {
    for name in ["long.mp3", "long.ogg"] {
        let whole = file(name);
        let opened = SoundFile::open(whole.clone()).unwrap();
        assert_eq!([opened.seconds, opened.decode(8000).unwrap().seconds()], [3.0; 2], "{name}");
        for tenths in 6..9 {
            let mut bytes = whole.clone();
            bytes[whole.len() * tenths / 10..][..whole.len() / 10].fill(0);
            refused(Sound::decode(bytes, 8000), "the audio is damaged");
        }
    }
}

#[test]
fn a_tag_after_flac_is_not_audio() {
    let tagged = [&file("tone.flac")[..], b"TAG", &[0; 125]].concat();
    assert_eq!(Sound::decode(tagged, 16_000).unwrap(), Sound::decode(file("tone.flac"), 16_000).unwrap());
}

#[test]
fn a_damaged_file_gives_an_error_or_finite_samples() {
    for name in FILES.into_iter().chain(OPUS_FILES) {
        for sound in flipped(&file(name), 40).flat_map(|bytes| Sound::decode(bytes, 22_050)) {
            assert!(sound.samples.iter().all(|sample| sample.is_finite()), "{name}");
        }
    }
}

#[test]
fn a_spectrogram_that_is_made_a_window_at_a_time_has_the_bits_of_a_whole_one() {
    let mel = Arc::new(Mel::new(8));
    // The longest is past what is kept, and the loudest value of each comes last.
    for (len, rate) in [(1, 16_000), (3001, 22_050), (16_077, 16_000), (62 * 4000 + 3, 4000)] {
        let sample = |at: usize| (at as f32 / len as f32).powi(9) * (at as f32 * 0.3).sin();
        let bytes = wav(&Sound { rate, samples: (0..len).map(sample).collect() });
        let mut samples = Sound::decode(bytes.clone(), 16_000).unwrap().samples;
        let mut spectrogram = Spectrogram::new(&SoundFile::open(bytes).unwrap(), mel.clone(), 50).unwrap();
        assert_eq!(spectrogram.samples, samples.len());
        samples.resize(samples.len().max(50 * MEL_HOP), 0.0);
        let whole = mel.spectrogram(&samples);
        for start in (0..whole.len() / 8).step_by(37) {
            let wanted = &whole[start * 8..whole.len().min((start + 50) * 8)];
            assert_eq!(spectrogram.window(start, 50).unwrap(), wanted, "{len} at {start}");
        }
    }
}
