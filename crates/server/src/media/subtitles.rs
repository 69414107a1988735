//! Segments as SubRip and WebVTT files.

use tokmill_stages::Segment;

/// SubRip has no escapes, so what players would take for a tag or a style is changed to a sign that looks like it.
pub fn srt(segments: &[Segment]) -> String {
    let cue = |((segment, text), number): ((_, String), usize)| {
        format!(
            "{number}\n{}\n{}\n\n",
            times(segment, ','),
            text.replace('<', "‹").replace('>', "›").replace("{\\", "{ \\")
        )
    };
    lines(segments).zip(1..).map(cue).collect()
}

pub fn vtt(segments: &[Segment]) -> String {
    let cue = |(segment, text): (_, String)| {
        format!("{}\n{}\n\n", times(segment, '.'), text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    };
    format!("WEBVTT\n\n{}", lines(segments).map(cue).collect::<String>())
}

/// Each text on one line, since a blank one would end its cue.
fn lines(segments: &[Segment]) -> impl Iterator<Item = (&Segment, String)> {
    let line = |segment: &Segment| {
        segment.text.replace(char::is_control, " ").split_whitespace().collect::<Vec<_>>().join(" ")
    };
    segments.iter().map(move |segment| (segment, line(segment))).filter(|(_, line)| !line.is_empty())
}

fn times(segment: &Segment, point: char) -> String {
    let time = |seconds: f64| {
        let ms = (seconds * 1000.0).round() as u64;
        format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
    };
    format!("{} --> {}", time(segment.start), time(segment.end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_end_a_cue_or_become_markup() {
        let segments = [(0.0, 1.5, " Q&A\n\n<b> --> {\\an8}"), (1.5, 2.0, " \n"), (59.9996, 3600.02, " Bye.")]
            .map(|(start, end, text)| Segment { start, end, text: text.into(), ..Segment::default() });
        assert_eq!(
            srt(&segments),
            "1\n00:00:00,000 --> 00:00:01,500\nQ&A ‹b› --› { \\an8}\n\n2\n00:01:00,000 --> 01:00:00,020\nBye.\n\n"
        );
        assert_eq!(
            vtt(&segments),
            "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nQ&amp;A &lt;b&gt; --&gt; {\\an8}\n\n00:01:00.000 --> 01:00:00.020\nBye.\n\n"
        );
    }
}
