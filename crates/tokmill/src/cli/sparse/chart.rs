//! Draws the results of an eval: a panel for each figure, against the pages kept.

const COLOURS: [&str; 10] =
    ["#888888", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7b4fbf", "#8c6d31", "#b2182b"];
/// A panel's plot, and the distance from one panel to the next.
const PLOT: [f64; 2] = [260.0, 160.0];
const PITCH: [f64; 2] = [320.0, 230.0];

pub struct Chart {
    pub title: String,
    pub panels: [&'static str; 4],
    pub dense: [f64; 4],
    /// All have the same budgets, in rising order.
    pub series: Vec<Series>,
}

pub struct Series {
    pub name: String,
    pub points: Vec<(usize, [f64; 4])>,
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>\n")
}

fn line(points: impl IntoIterator<Item = [f64; 2]>, colour: &str, more: &str) -> String {
    let points: Vec<_> = points.into_iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline points='{}' fill='none' stroke='{colour}' {more}/>\n", points.join(" "))
}

impl Chart {
    pub fn svg(&self) -> String {
        let height = (2.0 * PITCH[1] + 50.0).max(20.0 * self.series.len() as f64 + 100.0);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 860 {height}' \
             font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{}",
            text(20.0, 24.0, "start", &self.title)
        );
        for panel in 0..self.panels.len() {
            svg += &self.panel(panel);
        }
        let dense = ("dense", "black", "stroke-dasharray='4 3'");
        let names = self.series.iter().zip(COLOURS.iter().cycle());
        let entries =
            std::iter::once(dense).chain(names.map(|(series, colour)| (&*series.name, *colour, "stroke-width='2'")));
        for (index, (name, colour, style)) in entries.enumerate() {
            let y = 70.0 + 20.0 * index as f64;
            svg += &(line([[670.0, y], [695.0, y]], colour, style) + &text(702.0, y + 4.0, "start", name));
        }
        svg + "</svg>\n"
    }

    fn panel(&self, panel: usize) -> String {
        let left = 55.0 + PITCH[0] * (panel % 2) as f64;
        let top = 65.0 + PITCH[1] * (panel / 2) as f64;
        let budgets: Vec<usize> = self.series[0].points.iter().map(|point| point.0).collect();
        let octaves = |pages: usize| (pages as f64 / budgets[0] as f64).log2();
        let x = |pages| left + PLOT[0] * octaves(pages) / octaves(budgets[budgets.len() - 1]).max(1.0);
        let points = self.series.iter().flat_map(|series| &series.points);
        let highest = points.map(|point| point.1[panel]).fold(self.dense[panel].max(1.0), f64::max);
        // The smallest of 1, 2.5 and 5 times a power of ten that reaches the highest figure in five steps or fewer.
        let unit = 10f64.powf((highest / 5.0).log10().floor());
        let step =
            [1.0, 2.5, 5.0].map(|n| n * unit).into_iter().find(|step| 5.0 * step >= highest).unwrap_or(10.0 * unit);
        let steps = (highest / step - 1e-6).ceil();
        let y = |figure: f64| top + PLOT[1] * (1.0 - figure / (steps * step));
        let level = |figure| [[left, y(figure)], [left + PLOT[0], y(figure)]];

        let mut svg = text(left, top - 12.0, "start", self.panels[panel]);
        for figure in (0..=steps as usize).map(|index| index as f64 * step) {
            svg +=
                &(line(level(figure), "#dddddd", "") + &text(left - 8.0, y(figure) + 4.0, "end", &figure.to_string()));
        }
        for &pages in &budgets {
            svg += &text(x(pages), top + PLOT[1] + 16.0, "middle", &pages.to_string());
        }
        svg += &text(left + PLOT[0] / 2.0, top + PLOT[1] + 32.0, "middle", "pages kept");
        svg += &line(level(self.dense[panel]), "black", "stroke-dasharray='4 3'");
        for (series, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
            let points: Vec<_> = series.points.iter().map(|(pages, figures)| [x(*pages), y(figures[panel])]).collect();
            for [x, y] in &points {
                svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='2.5' fill='{colour}'/>\n");
            }
            svg += &line(points, colour, "stroke-width='1.5'");
        }
        svg
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_lie_on_a_log_scale_and_names_stay_text() {
        let points = [(8, 0.0), (16, 50.0), (32, 100.0)].map(|(pages, figure)| (pages, [figure; 4])).into();
        let series = vec![Series { name: "<a&b>".into(), points }];
        let svg = Chart { title: String::new(), panels: [""; 4], dense: [100.0; 4], series }.svg();
        assert!(svg.contains("points='55.0,225.0 185.0,145.0 315.0,65.0'") && svg.contains(">&lt;a&amp;b&gt;<"));
    }
}
